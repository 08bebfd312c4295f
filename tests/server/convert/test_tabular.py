"""Tabular models, exported in this process and compared with their libraries on rows that the export never saw."""

import json

import numpy as np
import pytest

from opserve.testing import LocalPipeline
from opserve_protos.errors import InvalidArgument
from opserve_server.base.errors import StartupError
from opserve_server.cli.compare_export import compare_tensors
from opserve_server.cli.rows.cells import read_cells

pytestmark = pytest.mark.slow
ROLES = ("input", "output")


@pytest.fixture(scope="module")
def tabular():
    """Imported here, since the quick tests should not pay for these libraries."""
    from tests.support import tabular

    return tabular


@pytest.fixture
def converted(tmp_path):
    from opserve_server.convert.tabular.export import export

    opened = []

    def convert(model, sample=None):
        export(model, sample, tmp_path / "out", tmp_path / "answers.npz")
        opened.append(served := LocalPipeline(source=str(tmp_path / "out")))
        with np.load(tmp_path / "answers.npz") as file:
            feed, expected = ({key.split("/", 2)[2]: file[key] for key in file if f"/{role}/" in key} for role in ROLES)
        compare_tensors([served.predict(feed)], [expected], 1e-5)
        return served

    yield convert
    for served in opened:
        served.__exit__()


MODELS = [
    *("logistic", "forest", "regression forest", "gradient boosting", "histograms", "ordinal", "target", "search"),
    *("svc", "linear svc", "mlp", "pca", "log target", "scaled target"),
    *("svr", "linear svr", "polynomial svr", "vote", "stack", "stack of margins", "bag"),
    *("xgboost", "xgboost regression", "xgboost sparse", "xgboost dart"),
    *("lightgbm", "lightgbm regression", "lightgbm zeros", "lightgbm pipeline"),
]


@pytest.mark.parametrize("name", MODELS)
def test_records_get_the_librarys_answers(tabular, converted, name):
    model, rows = tabular.fitted(name)
    answers = converted(model, tabular.as_sample(rows.head(20))).predict(tabular.records(rows))
    if "prediction" in answers:
        np.testing.assert_allclose(answers["prediction"], model.predict(rows), rtol=1e-5, atol=1e-5)
        return
    assert answers["label"].tolist() == model.predict(rows).tolist()
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(answers["probabilities"], model.predict_proba(rows), atol=1e-6)


def test_booleans_and_lightgbms_spaces_need_no_sample(tabular, converted):
    model, rows = tabular.fitted("lightgbm")
    served, records = converted(model), tabular.records(rows)
    assert {record["member"] for record in records} == {True, False}
    np.testing.assert_allclose(served.predict(records)["probabilities"], model.predict_proba(rows), atol=1e-6)
    with pytest.raises(InvalidArgument, match='unknown input "Home town"'):
        served.predict(records[0] | {"Home_town": "Oslo"})
    del records[1]["Home town"]
    with pytest.raises(InvalidArgument, match=r'feed\[1\] lacks the input "Home_town" \(send null'):
        served.predict(records)
    assert read_cells([("member", "TRUE")], served.metadata.inputs["member"], None, ",") == 1


@pytest.mark.parametrize("library", ["tree", "xgboost", "lightgbm"])
def test_a_value_beside_a_threshold_goes_the_way_that_its_library_sends_it(tabular, converted, library):
    model = tabular.stump(library).fit(np.repeat([0.1, 0.3], 30)[:, None], np.repeat([0.0, 1.0], 30))
    edges = np.float32([0.2, 0.3]).astype(float)
    values = np.r_[0.2, 0.3, edges][:, None] + np.outer([1e-16 / 4, 1e-9, 1e-8], np.arange(-4, 5)).ravel()
    expected = model.predict(values.reshape(-1, 1))
    assert len(set(expected)) == 2
    served = converted(model).predict({"features": values.reshape(-1, 1)})
    np.testing.assert_allclose(served["prediction"], expected, atol=1e-6)


def test_what_the_library_refuses_is_refused_by_name(tabular, converted):
    model, rows = tabular.fitted("strict")
    served, record = converted(model), {"Age (years)": 30, "Home town": "Oslo", "class/deck": 1}
    assert served.metadata.outputs["probabilities"].labels == ("high", "low", "mid")
    assert served.predict(record | {"id": 7})["label"].tolist() == model.predict(rows[:1].assign(**record)).tolist()
    for change, cause in [
        ({"Home town": "Olso"}, r'column "Home town" is "Olso".*not trained on.*Oslo'),
        ({"class/deck": 9}, 'column "class/deck" is 9'),
        ({"Age (years)": None}, "takes no missing values"),
        ({"Age (years)": "NaN"}, r'column "Age \(years\)" is missing'),
        ({"Age (years)": "Infinity"}, "is infinite"),
        ({"Age": 3}, 'unknown input "Age"'),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            served.predict(record | change)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("own function", "calls the function round"),
        ("text", "TfidfVectorizer"),
        ("linear leaves", "linear models"),
        ("outliers", "IsolationForest"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(tabular, converted, name, cause):
    with pytest.raises(StartupError, match=cause):
        converted(tabular.fitted(name)[0])


@pytest.mark.parametrize("name", ["xgboost", "lightgbm"])
def test_a_boosters_own_file_is_known_and_gives_its_probabilities(tabular, converted, tmp_path, name):
    from opserve_server.convert.tabular.boosters import booster_of
    from opserve_server.convert.tabular.files import library_of

    model, rows = tabular.fitted(name)
    for file in ("model.json", "model.ubj"):
        booster_of(model).save_model(tmp_path / file)
        assert library_of(tmp_path / file) == name
    answers = converted(booster_of(model), tabular.as_sample(rows)).predict(tabular.records(rows))
    np.testing.assert_allclose(answers["probabilities"], model.predict_proba(rows), atol=1e-6)


def test_a_later_format_is_refused(tabular, converted, tmp_path):
    converted(tabular.fitted("strict")[0])
    file = tmp_path / "out/tabular.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    with pytest.raises(StartupError, match="has format 2, and this opserve reads 1"):
        LocalPipeline(source=str(tmp_path / "out"))
