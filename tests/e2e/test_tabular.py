"""From a pickled pipeline to a spreadsheet of its answers."""

import csv
import io
import pickle

import pytest
from click.testing import CliRunner

from opserve_server.cli.main import main
from tests.support.servers import FREE_PORTS


class Trap:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    "arguments",
    [
        ["convert", "model.pkl", "out"],
        ["serve", *FREE_PORTS, "--model", "model.pkl"],
        ["serve", *FREE_PORTS, "--model", "."],
    ],
)
def test_a_pickle_is_not_loaded_unasked(launch, tmp_path, arguments):
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(Trap()))
    message = launch(*arguments, cwd=tmp_path).failure()
    assert f"`opserve convert {tmp_path / 'model.pkl'} OUT --trust-pickle`" in message
    assert [path.name for path in tmp_path.iterdir()] == ["model.pkl"]


def test_a_pipeline_scores_a_csv_file(launch, serve, tmp_path):
    from tests.support import tabular

    model, rows = tabular.fitted("logistic")
    rows = rows[:40].assign(label="mine", id=["=cmd()", "-5", "a;=1+1", *rows["id"][3:40]])
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(model))
    rows.to_csv(tmp_path / "rows.csv", index=False, na_rep="NA")
    command = launch("convert", "model.pkl", "out", "--trust-pickle", "--sample", "rows.csv", cwd=tmp_path)
    assert command.process.wait(170) == 0, command.log
    with (tmp_path / "rows.csv").open("a") as file:
        file.write("last,old,1,Oslo,1,True,mine\n")
    server = serve("--no-proxy", "--model", tmp_path / "out")

    def predict(*arguments):
        result = CliRunner().invoke(main, ["predict", "--server", server.grpc, "--csv", *arguments])
        return result.exit_code, result.stdout_bytes.decode("utf-8-sig")

    code, text = predict("--file", str(tmp_path / "rows.csv"))
    *written, bad = csv.DictReader(io.StringIO(text))
    classes = [f"probabilities.{name}" for name in model.classes_]
    assert (code, list(bad)) == (1, [*rows.columns, "result.label", *classes, "truncated", "error"])
    assert [row["id"] for row in written[:3]] == ["'=cmd()", "-5", "a;=1+1"]
    assert text.splitlines()[3].startswith('"a;=1+1",')
    assert [row["result.label"] for row in written] == model.predict(rows).tolist()
    assert [float(row[name]) for row in written for name in classes] == pytest.approx(model.predict_proba(rows).ravel())
    assert (bad["id"], bad["error"]) == ("last", 'column "Age (years)" is "old"; expected a number')

    rows[:1].to_csv(tmp_path / "german.csv", sep=";", decimal=",", index=False)
    code, text = predict("--file", str(tmp_path / "german.csv"), "--keep", "id", "--fetch", "probabilities")
    assert text.splitlines()[1].startswith(f"'=cmd();{written[0][classes[0]][:6].replace('.', ',')}")
