// The system's OpenSSL, which is loaded on first use. A program that opens no store runs without
// it, and a wheel gets the trust store, the configuration and the security fixes of the machine on
// which it runs.
#pragma once

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/ssl.h>

namespace widelane::storage {

// Some of OpenSSL's calls are macros, such as SSL_CTX_set_mode. This lists the functions that they
// expand to.
#define WL_OPENSSL_FUNCTIONS(X)         \
  X(BIO_clear_flags)                    \
  X(BIO_get_data)                       \
  X(BIO_get_new_index)                  \
  X(BIO_meth_new)                       \
  X(BIO_meth_set_ctrl)                  \
  X(BIO_meth_set_write)                 \
  X(BIO_new)                            \
  X(BIO_set_data)                       \
  X(BIO_set_flags)                      \
  X(BIO_set_init)                       \
  X(ERR_clear_error)                    \
  X(ERR_get_error)                      \
  X(ERR_reason_error_string)            \
  X(EVP_Digest)                         \
  X(EVP_DigestFinal_ex)                 \
  X(EVP_DigestInit_ex)                  \
  X(EVP_DigestUpdate)                   \
  X(EVP_MD_CTX_copy_ex)                 \
  X(EVP_MD_CTX_free)                    \
  X(EVP_MD_CTX_new)                     \
  X(EVP_MD_fetch)                       \
  X(SSL_CTX_ctrl)                       \
  X(SSL_CTX_free)                       \
  X(SSL_CTX_load_verify_file)           \
  X(SSL_CTX_new)                        \
  X(SSL_CTX_set_default_passwd_cb)      \
  X(SSL_CTX_set_default_verify_paths)   \
  X(SSL_CTX_set_verify)                 \
  X(SSL_CTX_use_PrivateKey_file)        \
  X(SSL_CTX_use_certificate_chain_file) \
  X(SSL_connect)                        \
  X(SSL_ctrl)                           \
  X(SSL_free)                           \
  X(SSL_get_error)                      \
  X(SSL_new)                            \
  X(SSL_read)                           \
  X(SSL_set0_wbio)                      \
  X(SSL_set1_host)                      \
  X(SSL_set_rfd)                        \
  X(SSL_write)                          \
  X(TLS_client_method)

struct OpenSsl {
#define WL_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  WL_OPENSSL_FUNCTIONS(WL_DECLARE)
#undef WL_DECLARE
};

/// Throws an Error that says what to install if the library cannot be loaded.
const OpenSsl& openssl();

}  // namespace widelane::storage
