# Robust standard errors under fractional weights, for a binary and an ordinal outcome.
library(survey)
set.seed(1)
data <- data.frame(x = round(rnorm(150), 3), w = round(runif(150, 0.2, 40), 2))
data$grade <- findInterval(data$x + rlogis(150), c(-1, 1))
data$event <- as.integer(data$grade == 2)
design <- svydesign(~1, weights = ~w, data = data)
control <- list(reltol = 1e-14)
fits <- list(
  binomial = svyglm(event ~ x, design, family = quasibinomial, epsilon = 1e-14),
  ordinal = svyolr(factor(grade) ~ x, design, control = control)
)
# A design without strata or clusters multiplies HC0 by n / (n - 1).
slopes <- lapply(fits, function(fit) {
  list(estimate = coef(fit)[["x"]], std_error = sqrt(vcov(fit)["x", "x"] * 149 / 150))
})
jsonlite::write_json(
  c(list(data = as.list(data)), slopes), "fractional_weights.json", digits = 12, auto_unbox = TRUE
)
