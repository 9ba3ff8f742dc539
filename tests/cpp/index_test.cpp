#include "store/index.hpp"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <ranges>

#include "store/speeds.hpp"
#include "store/valkey/cluster.hpp"

namespace widelane::storage {
namespace {

/// As a store does it: the part that is there is touched, and the rest is added.
void request(Index& index, const std::vector<Id>& chain, bool is_reuse = true) {
  for (const Id id : std::views::reverse(chain)) index.touch(id, is_reuse);
  for (Id parent; const Id id : chain) {
    if (index.find(id) == nullptr) {
      const auto victims = index.victims_for(parent, 1);
      if (!victims) return;
      for (const Id victim : *victims) index.erase(victim);
      index.add(id, parent, {}, 1, index.was_evicted_recently(id));
    }
    parent = id;
  }
}

std::vector<Id> chain_of(u64 name, u64 length) {
  std::vector<Id> chain;
  for (u64 i = 1; i <= length; ++i) chain.push_back({name, i});
  return chain;
}

TEST(Index, NeverKeepsAChunkWithoutItsParent) {
  Index index(200);
  std::mt19937 random(1);
  std::map<Id, Id> parents;
  for (int i = 0; i < 5000; ++i) {
    std::vector<Id> chain;
    for (u64 path = 1, depth = random() % 30; chain.size() <= depth;) {
      path = path * 5 + (random() % 8 < 6 ? 0 : random() % 5);
      const Id id{path, chain.size() + 1};
      parents[id] = chain.empty() ? Id{} : chain.back();
      chain.push_back(id);
    }
    request(index, chain, random() % 2 == 0);
    std::size_t count = 0;
    index.for_each([&](const Index::Item& item) {
      ++count;
      ASSERT_EQ(index.find(item.id), &item);
      ASSERT_TRUE(parents[item.id] == Id{} || index.find(parents[item.id]) != nullptr);
    });
    ASSERT_EQ(count, index.bytes());
    ASSERT_LE(count, 200);
  }
}

TEST(Index, KeepsTheFrontOfWhatDoesNotFit) {
  Index index(10);
  request(index, chain_of(1, 25));
  EXPECT_NE(index.find({1, 10}), nullptr);
  EXPECT_EQ(index.size(), 10);
}

TEST(Index, WhatWasReusedOutlastsAFloodButNotForEver) {
  Index index(20);
  request(index, chain_of(1, 5));
  request(index, chain_of(1, 5));
  u64 name = 2;
  for (; name < 8; ++name) request(index, chain_of(name, 5));
  EXPECT_NE(index.find({1, 5}), nullptr);
  for (; name < 50; ++name) request(index, chain_of(name, 5));
  EXPECT_EQ(index.find({1, 1}), nullptr);
}

TEST(MovingAverage, IsForgottenAfterItsLifetime) {
  MovingAverage speed(30);
  speed.observe(2, 100);
  speed.observe(4, 110);
  EXPECT_EQ(speed.get(139), 3);
  EXPECT_EQ(speed.get(141), std::nullopt);
  speed.observe(1000, 150);
  EXPECT_EQ(speed.get(150), 1000);
}

TEST(Valkey, SlotsAreThoseOfTheClusterSpecification) {
  EXPECT_EQ(valkey::slot_of("123456789"), 0x31C3);
  EXPECT_EQ(valkey::slot_of("a{123456789}{b}"), 0x31C3);
  EXPECT_NE(valkey::slot_of("a{}{b}"), valkey::slot_of("b"));
}

TEST(Valkey, AnAddressTakesAnyPassword) {
  const auto address =
      valkey::Address::parse("rediss://me:p@:/?#%25%2f@[::1]:7000,pool/3?ttl=2min");
  EXPECT_EQ(address.user, "me");
  EXPECT_EQ(address.password, "p@:/?#%/");
  EXPECT_EQ(address.seeds, (std::vector<valkey::Node>{{"::1", 7000}, {"pool", 6379}}));
  EXPECT_EQ(std::tuple(address.uses_tls, address.database, address.ttl_seconds),
            std::tuple(true, 3, 120));
}

}  // namespace
}  // namespace widelane::storage
