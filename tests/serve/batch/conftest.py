import json

import pytest

from infire_serve.cli import main


class Files:
    """A job's input and output, and the command between them, in this process."""

    def __init__(self, folder, capsys):
        self.input, self.output, self._capsys = folder / "in.jsonl", folder / "out.jsonl", capsys

    def write(self, *rows):
        self.input.write_text(
            "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)
        )

    def arguments(self, *flags):
        return ["-i", str(self.input), "-o", str(self.output), *map(str, flags)]

    def run(self, *flags, status=0):
        """Gives the log."""
        returned = main(["batch", *self.arguments(*flags)])
        output, log = self._capsys.readouterr()
        assert (returned, output) == (status, ""), log
        return log

    def lines(self):
        """By `custom_id`, of which none may come twice."""
        lines = [json.loads(line) for line in self.output.read_bytes().splitlines()]
        by_id = {line["custom_id"]: line for line in lines}
        assert len(by_id) == len(lines)
        return by_id

    def texts(self):
        """None stands for an error."""
        return {
            name: None if line["error"] else line["response"]["body"]["choices"][0]["text"]
            for name, line in self.lines().items()
        }


@pytest.fixture
def job(tmp_path, capsys):
    return Files(tmp_path, capsys)
