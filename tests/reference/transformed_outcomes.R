# Reference values for transformed outcomes and nested factors. Run in this directory.
suppressMessages({library(survey); library(emmeans); library(jsonlite)})
set.seed(15)
n <- 120
rows <- data.frame(
  x = round(runif(n, 1, 3), 2), g = sample(c("a", "b", "c"), n, TRUE),
  w = round(runif(n, 0.5, 3), 2), repeats = sample(1:3, n, TRUE), unit = rep(1:20, each = 6)
)
rows$y <- round(exp(1 + 0.4 * rows$x + 0.3 * (rows$g == "b") + rgamma(n, 4, 4)), 2)
rows$p <- round(rows$y / (rows$y + 15), 4)

log_fit <- lm(log(y) ~ x * g, rows)
geometric <- emmeans(log_fit, "g")
pairs_table <- summary(contrast(geometric, "trt.vs.ctrl", adjust = "none"), type = "response", infer = TRUE)
additive <- lm(log(y) ~ x + g, rows)

# Duan's estimate of the average outcome with g set to "b", by the full double sum.
compute_margin <- function(outcome, inverse, weights, averaging = weights, precision = rep(1, n)) {
  design <- model.matrix(~ x + g, rows)
  coefficients <- lm.wfit(design, outcome, weights * precision)$coefficients
  residuals <- drop(outcome - design %*% coefficients) * sqrt(precision)
  design[, c("gb", "gc")] <- rep(c(1, 0), each = n)
  means <- inverse(drop(design %*% coefficients) + outer(1 / sqrt(precision), residuals))
  weighted.mean(means %*% weights / sum(weights), averaging)
}
# The infinitesimal jackknife: each row's weight times the derivative in that weight.
compute_influence <- function(estimator, weights) sapply(seq_len(n), function(i) {
  step <- replace(numeric(n), i, 1e-4 * weights[i])
  (estimator(weights + step) - estimator(weights - step)) / 2e-4
})
ones <- rep(1, n)
design <- svydesign(~unit, weights = ~w, data = rows)
replicates <- as.svrepdesign(design, type = "JK1")
transforms <- list(
  "log(y)" = exp, "log1p(y)" = expm1, "sqrt(y)" = function(z) z^2, "asinh(y)" = sinh,
  "qlogis(p)" = plogis, "I((y^0.3 - 1) / 0.3)" = function(z) (1 + 0.3 * z)^(1 / 0.3)
)
smearing <- Map(function(text, inverse) {
  outcome <- as.numeric(eval(str2lang(text), rows))
  estimator <- function(weights) compute_margin(outcome, inverse, weights)
  conditional <- function(weights) compute_margin(outcome, inverse, weights, ones)
  weighted <- function(weights) compute_margin(outcome, inverse, weights, ones, rows$w)
  survey_influence <- compute_influence(estimator, rows$w) / rows$w
  interval <- predict(lm(outcome ~ x + g, rows), rows[1:3, ], interval = "prediction")
  summarize <- function(estimator) c(estimator(ones), sqrt(sum(compute_influence(estimator, ones)^2)))
  list(
    robust = summarize(conditional), unconditional = summarize(estimator), precision = summarize(weighted),
    survey = c(estimator(rows$w), SE(svytotal(survey_influence, design))),
    replicates = c(estimator(rows$w), SE(withReplicates(replicates, function(weights, data) estimator(weights)))),
    prediction_bounds = unname(t(inverse(interval[, c("lwr", "upr")])))
  )
}, names(transforms), transforms)

# Plots have unique names, and their number differs between treatments. `index` restarts in each.
nested <- data.frame(
  treatment = rep(c("t1", "t2"), c(6, 4)), plot = rep(paste0("p", 1:5), each = 2),
  index = rep(c("i1", "i2", "i3", "i1", "i2"), each = 2),
  subplot = paste0("s", c(1, 2, 3, 3, 4, 5, 6, 7, 8, 8))
)[sample(c(1:10, 1:10, sample(10, 40, TRUE))), ]
nested$season <- sample(c("dry", "wet"), 60, TRUE, c(0.3, 0.7))
nested$x <- round(runif(60), 2)
nested$y <- round(rnorm(60) + as.integer(factor(nested$subplot)), 2)
nested_cases <- list(
  c("y ~ treatment / plot", "treatment"), c("y ~ treatment / index", "treatment"),
  c("y ~ treatment + plot + x", "treatment"), c("y ~ treatment / plot / subplot", "treatment"),
  c("y ~ treatment / plot / subplot", "plot"), c("y ~ treatment + plot + subplot", "treatment"),
  c("y ~ treatment / plot + season", "season"), c("y ~ treatment * season + plot", "treatment"),
  c("y ~ treatment / plot", "plot")
)
balanced <- lapply(nested_cases, function(case) {
  means <- suppressMessages(summary(emmeans(lm(as.formula(case[1]), nested), case[2])))
  means <- means[order(means[[case[2]]]), ]
  list(formula = case[1], variable = case[2], estimate = means$emmean, std_error = means$SE)
})

write_json(list(
  rows = rows, nested = nested, smearing = smearing, balanced = balanced,
  ratios = as.list(pairs_table[c("ratio", "SE", "lower.CL", "upper.CL", "p.value")]),
  slope = unname(c(coef(additive)["x"], confint(additive)["x", ]))
), "transformed_outcomes.json", digits = NA, dataframe = "columns", rownames = FALSE, auto_unbox = TRUE)
