import logging
import os

from infire_serve.operations.logs import server_log


def test_a_traceback_has_its_places_and_kinds_but_no_message(capfd):
    prompt = "my " + "secret"
    with server_log("info"):
        try:
            try:
                int(prompt)
            except ValueError:
                raise KeyError(prompt) from None
        except KeyError:
            for name in ("infire_jax", "aiohttp.server", "grpc._cython.cygrpc"):
                logging.getLogger(name).exception("it failed")
    errors = capfd.readouterr().err
    assert [errors.count(each) for each in ("int(prompt)", "\nValueError", "\nKeyError", prompt)] == [
        3,
        3,
        3,
        0,
    ]


def test_a_log_that_nobody_reads_drops_lines_and_holds_up_nobody(monkeypatch):
    monkeypatch.setattr("infire_serve.operations.logs.BACKLOG_LINES", 10)
    logger, (reading, writing) = logging.getLogger("infire_jax"), os.pipe()
    with os.fdopen(reading) as reader, os.fdopen(writing, "w") as writer:
        monkeypatch.setattr("sys.stderr", writer)
        with server_log("info"):
            for _ in range(200):
                logger.info("x" * 10_000)  # far more than a pipe holds
            while "dropped" not in reader.readline():
                logger.info("again")
