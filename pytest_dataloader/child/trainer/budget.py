"""Decides when a training script has run far enough. Runs in the trainer.

A loader may give `batches` x `epochs` batches at each place in the script that iterates it. So a
pass that only takes the data's mean does not use up the training loop's share.
"""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dataloader.protocol.job import ScriptLimits


@dataclass
class Account:
    """The batches of one loader at one place, with those of the loaders that it replaced."""

    given: int = 0
    #: Its passes that have neither ended nor been dropped.
    open_passes: int = 0
    #: The script's count of batches when it last gave one, and when it last began a pass.
    gave_at: int = -1
    began_at: int = -1


class Budget:
    def __init__(self, limits: ScriptLimits) -> None:
        self._limits = limits
        self._accounts: list[Account] = []
        self._batches = 0

    def new_account(self) -> Account:
        self._accounts.append(Account())
        return self._accounts[-1]

    def _is_spent(self, account: Account) -> bool:
        batches = self._limits.batches
        return batches is not None and account.given >= batches * self._limits.epochs

    def may_begin(self, account: Account) -> bool:
        """A loader that has had its share goes again only as a part of another's epoch."""
        in_progress = (
            other.open_passes and other.gave_at > account.began_at and not self._is_spent(other)
            for other in self._accounts
        )
        allowed = not self._is_spent(account) or any(in_progress)
        account.began_at = self._batches
        return allowed

    def count(self, account: Account) -> None:
        self._batches += 1
        account.given += 1
        account.gave_at = self._batches
