"""`llamamem keygen` and `llamamem encrypt`."""

from llamamem.cli.common import (
    ActorOption,
    ConfigOption,
    JsonOption,
    actor_or_login,
    console,
    print_json,
    progress_bar,
)


def keygen() -> None:
    """Print a new key for privacy.key. Without it, what it encrypts is lost."""
    from llamamem import new_key

    print(new_key())


def encrypt(
    config: ConfigOption = None, actor: ActorOption = None, as_json: JsonOption = False
) -> None:
    """Encrypt the store with privacy.key, or move it there from privacy.old_keys.

    If it is cut short, run it again.
    """
    from llamamem import encrypt_store

    with progress_bar() as bar:
        task = bar.add_task("Encrypting", total=None)
        report = encrypt_store(
            config,
            actor=actor_or_login(actor),
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    if as_json:
        print_json(report)
        return
    console.print(
        f"The whole store is under privacy.key. Rewritten: records {report.records:,}, "
        f"users {report.users:,}."
    )
    if report.is_rotation:
        console.print("Take the old keys out of privacy.old_keys. Only backups still need them.")
