"""Programs that go on boosting in each step, with XGBoost and LightGBM."""

import lightgbm
import numpy as np
import xgboost

from tests.frameworks.harness import mark_step
from tests.frameworks.outcomes import outcome
from tune_resume import Loop, ResumableTrainable, load

X = np.random.default_rng(0).normal(size=(200, 6))
Y = X[:, 0] * X[:, 1] + X[:, 2]
XGBOOST_SAMPLING = {"subsample": 0.5, "colsample_bytree": 0.5, "seed_per_iteration": True}
LIGHTGBM_SAMPLING = {"bagging_fraction": 0.5, "bagging_freq": 1, "feature_fraction": 0.5, "verbose": -1}


def error_of(predictions):
    return float(np.abs(predictions - Y).mean())


def train_xgboost(config):
    params, data = {"eta": config["lr"], **XGBOOST_SAMPLING}, xgboost.DMatrix(X, Y)
    loop = Loop(config["folder"], config=config)
    for step in loop.steps(6):
        mark_step(config, step)
        loop.state["booster"] = xgboost.train(params, data, 2, xgb_model=loop.state.get("booster"))
    return {"model": bytes(loop.state["booster"].save_raw())}


def load_xgboost(checkpoint):
    booster = xgboost.Booster()
    load(checkpoint, **{"state.booster": booster})
    return {"model": bytes(booster.save_raw())}


def train_lightgbm(config):
    params, data = {"eta": config["lr"], **LIGHTGBM_SAMPLING}, lightgbm.Dataset(X, Y, free_raw_data=False)
    loop = Loop(config["folder"], config=config)
    for step in loop.steps(6):
        mark_step(config, step)
        loop.state["booster"] = lightgbm.train(params, data, 2, init_model=loop.state.get("booster"))
    return {"model": loop.state["booster"].model_to_string()}


def load_lightgbm(checkpoint):
    state = {}
    load(checkpoint, state=state, allow_pickle=True)
    return {"model": state["booster"].model_to_string()}


class BothLibraries(ResumableTrainable):
    def setup(self, config):
        self.matrix, self.dataset = xgboost.DMatrix(X, Y), lightgbm.Dataset(X, Y, free_raw_data=False)
        self.first = self.second = None

    def step(self):
        mark_step(self.config, self.iteration)
        rate = {"eta": self.config["lr"]}
        self.first = xgboost.train(rate | XGBOOST_SAMPLING, self.matrix, 2, xgb_model=self.first)
        self.second = lightgbm.train(rate | LIGHTGBM_SAMPLING, self.dataset, 2, init_model=self.second)
        return {"loss": error_of(self.first.predict(self.matrix) + self.second.predict(X))}


class Ways(ResumableTrainable):
    """`config["way"]` names the method that makes the step's model."""

    def setup(self, config):
        self.params = {"seed": 1, **config["params"]}
        self.matrix = xgboost.DMatrix(X, Y)
        self.dataset = lightgbm.Dataset(X, Y, weight=np.ones(len(Y)), free_raw_data=False)
        self.model = None
        if config["way"] == "frozen":
            self.model = self.afresh()
        elif config["way"] in ("update", "update_and_reset"):
            self.model = xgboost.Booster(self.params, [self.matrix])
        elif config["way"] == "lightgbm_update":
            self.model = lightgbm.Booster(self.params, lightgbm.Dataset(X, Y))

    def step(self):
        self.model = getattr(self, self.config["way"])()
        data = self.matrix if isinstance(self.model, xgboost.Booster) else X
        return {"loss": error_of(self.model.predict(data))}

    def train_on(self):
        return xgboost.train(self.params, self.matrix, 2, xgb_model=self.model)

    def new_seed(self):
        return xgboost.train(self.params | {"seed": self.iteration}, self.matrix, 2, xgb_model=self.model)

    def afresh(self):
        return xgboost.train(self.params, self.matrix, 2 + self.iteration)

    def frozen(self):
        return self.model

    def update(self):
        self.model.update(self.matrix, self.iteration)
        return self.model

    def update_and_reset(self):
        return self.update().reset()

    def regressor(self):
        earlier = self.model.get_booster() if self.model else None
        return xgboost.XGBRegressor(n_estimators=2, **self.params).fit(X, Y, xgb_model=earlier)

    def reweight(self):
        self.matrix.set_weight(np.abs(Y))
        return self.train_on()

    def lightgbm_train_on(self):
        return lightgbm.train(self.params, self.dataset, 2, init_model=self.model, keep_training_booster=True)

    def lightgbm_regressor(self):
        return lightgbm.LGBMRegressor(n_estimators=2, **self.params).fit(X, Y, init_model=self.model)

    def lightgbm_reweight(self):
        self.dataset.set_weight(np.abs(Y))
        return self.lightgbm_train_on()

    def lightgbm_update(self):
        self.model.update()
        return self.model


def run_way(folder, way, params, saved_at, is_resume):
    """The losses of the two steps after the save. It saves again after each of them."""

    def run():
        trial = Ways({"way": way, "params": params})
        if is_resume:
            trial.restore(f"{folder}/saved")
        else:
            for _ in range(saved_at):
                trial.train()
            trial.save(f"{folder}/saved")
        losses = []
        for step in range(2):
            losses.append(trial.train()["loss"])
            trial.save(f"{folder}/{is_resume}-{step}")
        return losses

    return outcome(run)
