"""A record that cannot be read, and the proof that its error reaches the training loop."""

from customers import Customers


def test_missing_record_is_reported(dl):
    with dl.raises(
        FileNotFoundError, match="customer_003", index=2, origin="__getitem__"
    ) as caught:
        dl.check(Customers(missing=2), batch_size=2)
    assert caught.finding.worker == (None if dl.cell.start == "main" else 1)


def test_loads_once_the_record_is_there(dl):
    assert dl.check(Customers(), batch_size=2).batches == 2
