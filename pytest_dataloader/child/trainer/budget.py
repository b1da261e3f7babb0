"""Decides how far a training script runs. Runs in the trainer.

Each loader's epoch ends after `batches`, so that the script goes on to its validation. The model
is then half trained, so from the first such cut the script is stopped before it changes a file.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_dataloader.model.settings import Settings


@dataclass
class Account:
    """The batches of one loader, and of those that the same lines built before it."""

    given: int = 0
    #: Its passes that have neither ended nor been dropped.
    open_passes: int = 0
    #: The run's count of batches when it last gave one, and when it last began a pass.
    gave_at: int = -1
    began_at: int = -1


@dataclass
class Budget:
    settings: Settings
    accounts: list[Account] = field(default_factory=list)
    _clock: int = 0

    def _is_spent(self, account: Account) -> bool:
        batches = self.settings.batches
        return batches is not None and account.given >= batches * self.settings.epochs

    def may_begin(self, account: Account) -> bool:
        """A loader that has had its share goes again only as a part of another's epoch."""
        in_progress = (
            other.open_passes and other.gave_at > account.began_at and not self._is_spent(other)
            for other in self.accounts
        )
        allowed = not self._is_spent(account) or any(in_progress)
        account.began_at = self._clock
        return allowed

    def count(self, account: Account) -> None:
        self._clock += 1
        account.given += 1
        account.gave_at = self._clock
