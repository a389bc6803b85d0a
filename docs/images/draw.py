"""Draw the manual's pictures: python docs/images/draw.py"""

from pathlib import Path

import matplotlib.pyplot as plt

import glmkit as gk


def save_figure(figure, name):
    figure.savefig(Path(__file__).with_name(name), dpi=110)


election = gk.example("election")
fit = gk.glm("vote ~ ideology + age + education + income", election, "binomial")

figure, (left, right) = plt.subplots(1, 2, figsize=(9.5, 3.8), layout="constrained")
fit.plot("ideology", ax=left)
fit.effects(change="iqr").plot(ax=right)
for ax in (left, right):
    ax.spines[["top", "right"]].set_visible(False)
save_figure(figure, "overview.png")
save_figure(fit.coefficients(exponentiate=True).plot(), "forest.png")
save_figure(fit.check().plot(), "checks.png")

mixed = gk.glm("log(investment) ~ log(value) + year + (1 + year | firm)", gk.example("investment"))
save_figure(mixed.random_effects().plot(), "random-effects.png")

posterior = gk.bayes_glm(mixed.formula, gk.example("investment"), seed=1)
save_figure(posterior.plot("predictive", by="firm", statistic="sd"), "predictive-by-group.png")

people = gk.example("health").query("person <= 100")
posterior = gk.bayes_glm("visits ~ age + coinsurance", people, "negbin", keep="health", seed=1)
figure, (left, right) = plt.subplots(1, 2, figsize=(9.5, 3.8), layout="constrained")
posterior.plot("predictive", ax=left)
posterior.plot("predictive", by="health", statistic="mean", ax=right)
for ax in (left, right):
    ax.spines[["top", "right"]].set_visible(False)
save_figure(figure, "predictive.png")
