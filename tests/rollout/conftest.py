import json

import pytest

from proxy.cli import main


@pytest.fixture
def command(tmp_path, capsys):
    def command(*words, status=0):
        assert main([*map(str, words), "--state-dir", str(tmp_path)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in words else out + err

    return command
