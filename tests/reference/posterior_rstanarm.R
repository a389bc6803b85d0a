# Long rstanarm runs of multilevel models, with the same layout as posterior_numpyro.json.
# With one effect a level, in a binomial or Poisson model, decov is a gamma prior on the sd.
# From this directory: Rscript posterior_rstanarm.R
suppressMessages(library(rstanarm))

PROBABILITIES <- c(0.025, 0.5, 0.975)
MAX_REPORTED_LEVELS <- 6

# The mean, variance and quantiles are each tested through the mean of a function of the draws.
summarize_draws <- function(draws) {
  quantiles <- unname(quantile(draws, PROBABILITIES))
  functions <- c(list(draws, (draws - mean(draws))^2), lapply(quantiles, \(q) 1 * (draws < q)))
  list(
    mean = mean(draws), sd = sd(draws), quantiles = quantiles,
    function_sds = sapply(functions, sd), function_errors = sapply(functions, posterior::mcse_mean)
  )
}

sample_case <- function(formula, family, data, shape, rate) {
  fit <- stan_glmer(
    as.formula(formula), data, family,
    prior = normal(0, 1), prior_intercept = normal(0, 2),
    prior_covariance = decov(shape = shape, scale = 1 / rate),
    iter = 6000, warmup = 1000, adapt_delta = 0.99, refresh = 0, seed = 1
  )
  array <- as.array(fit)
  names <- dimnames(array)[[3]]
  is_variance <- startsWith(names, "Sigma")
  array[, , is_variance] <- sqrt(array[, , is_variance])
  names <- gsub("(Intercept)", "Intercept", names, fixed = TRUE)
  names <- sub("^Sigma\\[(\\w+):.*", "sd(Intercept | \\1)", names)
  is_effect <- startsWith(names, "b[")
  level <- as.integer(ifelse(is_effect, sub(".*:(\\d+)\\]$", "\\1", names), 0))
  names <- sub("^b\\[Intercept (\\w+):(\\d+)\\]", "effect(Intercept | \\1)[\\2]", names)
  indices <- which(level < MAX_REPORTED_LEVELS)
  summaries <- setNames(lapply(indices, \(index) summarize_draws(array[, , index])), names[indices])
  list(
    formula = formula, family = family$family, link = family$link,
    priors = list(
      slopes = "normal(0, 1)", Intercept = "normal(0, 2)",
      sd = sprintf("gamma(%g, %g)", shape, rate)
    ),
    data = data, divergence_count = rstan::get_num_divergent(fit$stanfit),
    max_rhat = max(apply(array, 3, posterior::rhat)), summaries = summaries
  )
}

# Row i has level i %/% run_length %% level_count of each factor, from 0.
simulate_rows <- function(row_count, ...) {
  data <- data.frame(x = round(rnorm(row_count, 1, 1), 2))
  eta <- 0.5 * data$x - 0.3
  for (name in names(list(...))) {
    factor <- list(...)[[name]]
    data[[name]] <- (seq_len(row_count) - 1) %/% factor$run_length %% factor$level_count
    eta <- eta + rnorm(factor$level_count, 0, factor$sd)[data[[name]] + 1]
  }
  list(data = data, eta = eta)
}

set.seed(19)
five_groups <- with(
  simulate_rows(20, g = list(level_count = 5, run_length = 4, sd = 1)),
  cbind(data, successes = rbinom(20, 6, plogis(eta)), trials = 6)
)
small_sd <- with(
  simulate_rows(60, g = list(level_count = 10, run_length = 6, sd = 0)),
  cbind(data, y = rpois(60, exp(eta + 1.5)))
)
crossed <- with(
  simulate_rows(
    96,
    g = list(level_count = 12, run_length = 8, sd = 1),
    h = list(level_count = 8, run_length = 1, sd = 0.6)
  ),
  cbind(data, y = rbinom(96, 1, plogis(eta)))
)
nested <- with(
  simulate_rows(
    54,
    g = list(level_count = 6, run_length = 9, sd = 0.6),
    h = list(level_count = 18, run_length = 3, sd = 0.4)
  ),
  cbind(data, time = rep(1:3, 18), y = rpois(54, rep(1:3, 18) * exp(eta)))
)

cases <- list(
  binomial_five_groups = sample_case(
    "cbind(successes, trials - successes) ~ x + (1 | g)", binomial(), five_groups, 1, 0.5
  ),
  poisson_small_sd = sample_case("y ~ x + (1 | g)", poisson(), small_sd, 1, 1),
  binomial_crossed = sample_case("y ~ x + (1 | g) + (1 | h)", binomial(), crossed, 1, 1),
  poisson_nested = sample_case(
    "y ~ x + offset(log(time)) + (1 | g) + (1 | h)", poisson(), nested, 2, 2
  )
)
jsonlite::write_json(
  cases, "posterior_rstanarm.json",
  dataframe = "columns", digits = I(5), auto_unbox = TRUE
)
