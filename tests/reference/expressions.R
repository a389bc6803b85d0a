# lm and glm on expressions of columns with missing values, and on R's conversion functions.
# From this directory: Rscript expressions.R
set.seed(15)
n <- 120
blank <- function(x, count) replace(x, sample(n, count), NA)
rows <- data.frame(
  age = sample(20:79, n, TRUE), z = round(rnorm(n), 2), smoker = blank(rbinom(n, 1, 0.5), 4),
  income = blank(round(runif(n, 10, 90), 1), 25), backup = blank(round(runif(n, 10, 90), 1), 50),
  job = blank(sample(c("farm", "office", "shop"), n, TRUE), 20),
  dose = blank(sample(c(1, 2, 10), n, TRUE), 15), code = sample(c(1:5, 99), n, TRUE),
  answer = sample(c("true", "FALSE", "T", "F"), n, TRUE), count = rpois(n, 3)
)
rows$packs <- blank(ifelse(rows$smoker == 1, sample(1:40, n, TRUE), NA), 16)
rows$brand <- ifelse(rows$smoker == 1, sample(c("a", "b"), n, TRUE), NA)
rows$y <- round(4 + 0.02 * rows$age + rnorm(n), 2)
days <- as.Date("2020-01-01") + sample(0:700, n, TRUE)
rows$day <- format(days)
rows$stamp <- format(days, "%d|%m|%Y")

describe <- function(fit, formula, family = "gaussian") {
  used <- as.integer(names(fitted(fit)))
  predictions <- unname(predict(fit, rows, type = "response"))
  # predict() puts an excluded value in the NA level, although the fit dropped such rows.
  if (grepl("exclude", formula)) predictions[-used] <- NA
  list(
    formula = formula, family = family, indices = used - 1,
    coefficients = I(unname(coef(fit))), predictions = predictions
  )
}
linear <- c(
  "y ~ ifelse(smoker == 1, packs, 0)",
  "y ~ smoker + ifelse(smoker == 1, log(packs), 0):age",
  "y ~ ifelse(smoker == 1, brand, 'none')",
  "y ~ ifelse(is.na(income), 0, income) + is.na(income)",
  "y ~ ifelse(is.na(income), backup, income)",
  "y ~ ifelse(is.na(job), 'unknown', job)",
  "y ~ ifelse(code == 99, NA, code)",
  "y ~ ifelse(code == 99, NA, code > 2)",
  "y ~ I(income > 50 | backup > 50)",
  "y ~ I(income > 50 & backup > 50)",
  "y ~ I(!is.na(income) & income > 50)",
  "y ~ xor(income > 50, age > 50)",
  "y ~ I(job %in% c('farm', NA))",
  "y ~ complete.cases(income, job) + is.finite(backup)",
  "y ~ pmax(income, backup, na.rm = TRUE)",
  "y ~ pmin(income, backup)",
  "y ~ addNA(job)",
  "y ~ addNA(dose) * z",
  "y ~ addNA(cut(income, c(0, 40, 70)))",
  "y ~ factor(job, exclude = NULL)",
  "y ~ factor(job, exclude = 'farm')",
  "y ~ factor(job, exclude = c('farm', NA))",
  "y ~ factor(code, exclude = 99)",
  "y ~ factor(job, levels = c(NA, 'shop', 'farm', 'office'), exclude = NULL)",
  "y ~ droplevels(factor(job))",
  "y ~ as.integer(droplevels(factor(code, levels = c(0, 99, 7, 1:5))))",
  "y ~ as.integer(age > 50) + as.integer(3 * z) + as.integer(factor(job))",
  "y ~ as.logical(smoker) + as.logical(answer)",
  "y ~ as.character(dose) + as.character(age > 50)",
  "y ~ I(as.Date(day) >= as.Date('2020-09-01'))",
  "y ~ as.numeric(as.Date(stamp, format = '%d|%m|%Y') - as.Date('2020-01-01'))",
  "y ~ as.numeric(as.Date(age, origin = '1970-02-01'))",
  "y ~ poly(age, z, degree = 3)",
  "y ~ poly(age, z, count, degree = 2, raw = TRUE)",
  "y ~ poly(cbind(age, z), 2)",
  "y ~ cut(age, c(30, 50, 70), labels = FALSE)",
  "ifelse(smoker == 1, packs, 0) ~ age",
  "is.na(income) + 0 ~ age",
  "y ~ age + offset(ifelse(is.na(income), backup, income) / 100)"
)
# R computes a statistic again from new data, so these are predicted for the same rows only.
statistics <- c(
  "y ~ I(age / IQR(age)) + I(z / mad(z))",
  "y ~ ifelse(is.na(income), mean(income, na.rm = TRUE), income)",
  "y ~ I(age - median(backup, na.rm = TRUE)) + I(z / IQR(income, na.rm = TRUE))",
  "y ~ cut(z, quantile(z, names = FALSE))"
)
fits <- lapply(c(linear, statistics), function(f) describe(lm(as.formula(f), rows), f))
trials <- "cbind(ifelse(smoker == 1, packs, 0), age) ~ z"
fits <- c(fits, list(describe(glm(as.formula(trials), binomial, rows), trials, "binomial")))

design <- survey::svydesign(~code, weights = ~age, data = rows)
domain <- survey::svyglm(y ~ z, subset(design, code != 99 & income > 30))
jsonlite::write_json(
  list(
    rows = as.list(rows), fits = fits,
    domain = list(coefficients = unname(coef(domain)), errors = unname(survey::SE(domain)))
  ),
  "expressions.json", auto_unbox = TRUE, digits = 12, na = "null"
)
