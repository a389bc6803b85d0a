# CR2 of a least-squares fit to the rows of covariances.R. Run from this folder: Rscript cr2.R
rows <- as.data.frame(jsonlite::read_json("covariances.json", simplifyVector = TRUE)$rows)
fit <- lm(amount ~ x + g, rows)
covariance <- sandwich::vcovCL(fit, rows$site, type = "HC2")
jsonlite::write_json(list(least_squares = unname(covariance)), "cr2.json", digits = NA)
