"""Small fitted tabular models, and rows for them with missing values and categories that they never saw."""

import io
import json

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, preprocessing
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR, LinearSVC, NuSVR
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

AGE, FARE, TOWN, DECK, MEMBER = "Age (years)", "Fare, €", "Home town", "class/deck", "member"
TOWNS = ["Oslo", "São Paulo", " padded", "=1+1", *(f"town {number}" for number in range(36))]
XGBOOST = {"n_estimators": 8, "n_jobs": 1, "enable_categorical": True}
LIGHTGBM = {"n_estimators": 8, "n_jobs": 1, "verbose": -1, "min_data_per_group": 2, "cat_smooth": 1}


def table(seed, towns=TOWNS):
    random, count = np.random.default_rng(seed), 400
    rows = pd.DataFrame(
        {
            "id": [f"row {number}" for number in range(count)],
            AGE: random.integers(0, 80, count).astype(float),
            FARE: random.lognormal(3, 1, count).round(2),
            TOWN: random.choice(towns, count),
            DECK: random.integers(1, 4, count),
            MEMBER: random.random(count) < 0.5,
        }
    )
    score = rows[AGE] / 40 + np.log(rows[FARE]) + rows[TOWN].map(towns.index) % 3 + rows[DECK] + rows[MEMBER]
    for name in (AGE, TOWN):
        rows.loc[random.random(count) < 0.1, name] = np.nan
    return rows, score


def prepared(estimator, encoder=None, *, sparse=False):
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), preprocessing.StandardScaler())
    encoder = encoder or preprocessing.OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=8)
    columns = make_column_transformer(
        (numbers, [AGE]),
        (preprocessing.FunctionTransformer(np.log1p), [FARE]),
        (make_pipeline(SimpleImputer(strategy="constant", fill_value="none"), encoder), [TOWN]),
        (preprocessing.OneHotEncoder(drop="first"), [DECK]),
        ("passthrough", [MEMBER]),
        sparse_threshold=float(sparse),
    )
    return make_pipeline(columns, *(estimator if isinstance(estimator, list) else [estimator]))


def fitted(name):
    """A model, and other rows than it was fitted on."""
    ordinal = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    strict = make_column_transformer((preprocessing.OneHotEncoder(), [TOWN, DECK]), ("passthrough", [AGE]))
    own_function = make_column_transformer((preprocessing.FunctionTransformer(np.round), [FARE]))
    forest = ensemble.RandomForestClassifier(5, random_state=0)
    members = [("forest", forest), ("boosted", LGBMClassifier(**LIGHTGBM)), ("linear", LogisticRegression())]
    model, target = {
        "logistic": (prepared(LogisticRegression(), sparse=True), "names"),
        "forest": (prepared(ensemble.RandomForestClassifier(7, max_depth=6, random_state=0)), "truths"),
        "regression forest": (prepared(ensemble.ExtraTreesRegressor(3, random_state=0), ordinal), "numbers"),
        "gradient boosting": (prepared(ensemble.GradientBoostingClassifier(n_estimators=4)), "names"),
        "histograms": (ensemble.HistGradientBoostingClassifier(max_iter=6), "truths"),
        "ordinal": (prepared(ensemble.HistGradientBoostingRegressor(loss="poisson", max_iter=6), ordinal), "numbers"),
        "target": (prepared(Ridge(), preprocessing.TargetEncoder(target_type="continuous")), "numbers"),
        "search": (GridSearchCV(prepared(Ridge()), {"ridge__alpha": [1]}, cv=2), "numbers"),
        "svc": (prepared([preprocessing.MinMaxScaler(clip=True), SVC()]), "names"),
        "linear svc": (prepared(LinearSVC()), "names"),
        "mlp": (prepared([preprocessing.RobustScaler(), MLPClassifier(4, max_iter=9, random_state=0)]), "truths"),
        "pca": (prepared([VarianceThreshold(0.03), PCA(3), LogisticRegression()]), "codes"),
        "log target": (TransformedTargetRegressor(prepared(Ridge()), func=np.log1p, inverse_func=np.expm1), "numbers"),
        "scaled target": (
            TransformedTargetRegressor(prepared(Ridge()), transformer=preprocessing.MinMaxScaler()),
            "numbers",
        ),
        "svr": (prepared(SVR(C=300)), "numbers"),
        "linear svr": (prepared(SVR(kernel="linear"), sparse=True), "numbers"),
        "polynomial svr": (prepared(NuSVR(kernel="poly", coef0=1)), "numbers"),
        "vote": (prepared(ensemble.VotingClassifier(members, voting="soft", weights=[1, 2, 3])), "truths"),
        "stack": (prepared(ensemble.StackingClassifier(members, cv=2, passthrough=True)), "names"),
        "stack of margins": (prepared(ensemble.StackingClassifier([members[0], ("svc", LinearSVC())], cv=2)), "names"),
        "bag": (prepared(ensemble.BaggingClassifier(n_estimators=3, max_features=0.8, random_state=0)), "truths"),
        "xgboost": (XGBClassifier(**XGBOOST), "codes"),
        "xgboost regression": (XGBRegressor(**XGBOOST, objective="reg:gamma", missing=2), "numbers"),
        "xgboost sparse": (prepared(XGBClassifier(**XGBOOST), sparse=True), "truths"),
        "xgboost dart": (XGBRegressor(**XGBOOST, booster="dart", rate_drop=0.5), "numbers"),
        "lightgbm": (LGBMClassifier(**LIGHTGBM), "names"),
        "lightgbm regression": (LGBMRegressor(**LIGHTGBM, objective="tweedie"), "numbers"),
        "lightgbm zeros": (LGBMRegressor(**LIGHTGBM, zero_as_missing=True, reg_sqrt=True), "numbers"),
        "lightgbm pipeline": (prepared(LGBMClassifier(**LIGHTGBM, sigmoid=0.7)), "truths"),
        "strict": (make_pipeline(strict, LogisticRegression(max_iter=900)), "names"),
        "own function": (make_pipeline(own_function, Ridge()), "numbers"),
        "text": (make_pipeline(make_column_transformer((TfidfVectorizer(), "id")), Ridge()), "numbers"),
        "outliers": (prepared(ensemble.IsolationForest(n_estimators=2)), "numbers"),
        "linear leaves": (prepared(LGBMRegressor(**LIGHTGBM, linear_tree=True)), "numbers"),
    }[name]
    # XGBoost refuses a category that it never saw.
    towns = [town.replace("ã", "a") for town in TOWNS] if isinstance(model, XGBClassifier | XGBRegressor) else TOWNS
    (rows, score), (others, _) = table(0, towns), table(1, [*towns, *["Lima"] * (towns is TOWNS)])
    if name == "strict":
        rows = rows.fillna({AGE: 1})
    elif name == "histograms" or isinstance(model, XGBClassifier | XGBRegressor | LGBMClassifier | LGBMRegressor):
        # LightGBM takes no comma in a name.
        rows, others = (
            each.drop(columns="id").rename(columns={FARE: "Fare"}).astype({TOWN: "category", DECK: "category"})
            for each in (rows, others)
        )
    codes = pd.qcut(score, 3, labels=False)
    targets = {"numbers": score, "codes": codes, "names": np.array(["low", "mid", "high"])[codes], "truths": codes > 0}
    return model.fit(rows, targets[target]), others[:150]


def stump(library):
    if library == "tree":
        return DecisionTreeRegressor()
    return XGBRegressor(**XGBOOST) if library == "xgboost" else LGBMRegressor(**LIGHTGBM)


def records(rows):
    return json.loads(rows.to_json(orient="records", double_precision=15))


def as_sample(rows):
    return pd.read_csv(io.StringIO(rows.to_csv(index=False)), dtype=object)
