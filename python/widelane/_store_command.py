"""`widelane store`, when a tier is Mooncake's."""

from ._command_line import Options, Result, run
from ._native import FormatError
from ._store import Store


def main(command: str, *arguments: str) -> int:
    def upkeep(options: Options) -> Result:
        with Store(list(map(_lending_nothing, options.all["TIER"])), timeout=10) as store:
            answer = getattr(store, command)(
                model=options.get("model"), tenant=options.get("tenant")
            )
        if answer.get("damaged"):
            raise FormatError(f"some chunks were damaged: {answer}".rstrip())
        return str(answer).rstrip(), answer

    return run(upkeep, arguments)


def _lending_nothing(tier: str) -> str:
    """Stops a Mooncake tier from lending this process's memory to the pool.

    Whatever the pool stored in that memory would be lost when the command ends.
    """
    if not tier.strip().lower().startswith("mooncake:"):
        return tier
    return tier.strip() + ("&" if "?" in tier else "?") + "segment=0"
