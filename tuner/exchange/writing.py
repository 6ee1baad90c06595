"""A stored search as a table that other tools read."""

from tuner.exchange import csv_table, t4
from tuner.exchange.sheet import Head
from tuner.store.records import StoredSearch

FORMATS = ("t4", "csv")


def render(search: StoredSearch, format: str) -> str:
    device, size, trials = search.device, search.size, search.trials()
    head = Head(
        search.space,
        device.name,
        device.vendor,
        device.architecture,
        search.driver,
        size.text,
        size.dtype,
        search.objective,
    )
    if format == "t4":
        return t4.render(head, trials)
    names = dict.fromkeys(name for trial in trials for name in trial.config)
    return csv_table.render(head, list(names), trials)
