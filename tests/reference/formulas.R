# Writes formulas.json: R's fitted values of y ~ A + term on formulas.csv, NA for rows left out.
# Run it in this folder with Rscript; it needs jsonlite.
library(splines)
data <- read.csv("formulas.csv")
terms <- c(
  'ns(age, 3)', 'ns(visits, df = 3)', 'splines::ns(age, knots = c(40, 60))', 'ns(age)',
  'ns(age, df = 4, Boundary.knots = c(30, 70))', 'ns(log(age), 2) * sex',
  'ns(age, knots = quantile(age, c(0.25, 0.75)))', 'ns(pmax(x, 0), df = 3)',
  'bs(age)', 'bs(age, degree = 2)', 'bs(age, knots = c(40, 60))', 'bs(age, 5)',
  'bs(age, degree = 1, knots = median(age))', 'bs(age, df = 4, Boundary.knots = c(30, 70))',
  'poly(age, 2, raw = TRUE)', 'stats::poly(x, degree = 3)', 'poly(age, deg = 2):sex',
  'cut(age, c(0, 40, 60, 100))', 'cut(age, c(0, 40, 60, Inf), right = FALSE)', 'cut(age, 3)',
  'cut(age, breaks = c(30, 50, 70))', 'cut(age, quantile(age), include.lowest = TRUE)',
  'cut(age, quantile(age, 0:3 / 3))', 'cut(age, seq(10, 90, by = 20), labels = FALSE)',
  'cut(age, c(-Inf, 50, Inf), labels = c("young", "old"))',
  'cut(visits, c(0, 3, max(visits)), right = FALSE, include.lowest = TRUE)',
  'as.numeric(cut(age, 4, ordered_result = TRUE))', 'findInterval(age, c(40, 60))',
  'relevel(factor(g), ref = "b")', 'relevel(factor(k), 3)', 'relevel(as.factor(k), "2")',
  'factor(k, levels = c(4, 3, 2, 1))', 'factor(k, levels = 1:3)', 'factor(k, exclude = 4)',
  'factor(k, labels = c("a", "a", "b", "c"))', 'factor(k, ordered = TRUE)', 'ordered(k)',
  'I(ordered(g, levels = c("c", "a", "b")) > "a")', 'as.numeric(factor(g, c("b", "c", "a")))',
  'as.numeric(as.character(factor(k * 2)))', 'as.character(k)', 'addNA(cut(lab, c(-9, 0, 9)))',
  'C(factor(g), contr.sum)', 'C(factor(k), contr.helmert)', 'C(factor(g), base = 2)',
  'interaction(g, sex)', 'interaction(k > 2, sex, drop = TRUE)', 'sex + x %in% sex', 'g / x',
  'I(g %in% c("a", "b"))', 'I(k %in% 1:2)', 'I(k %in% c(1, 4))', 'I(!g %in% "a")', 'I(k == "2")',
  'I(lab %in% c(NA, 0.74))', 'is.na(lab) + ifelse(is.na(lab), 0, lab)', '(!is.na(lab))',
  'ifelse(is.na(lab), mean(lab, na.rm = TRUE), lab)', 'ifelse(age > 70, NA, age)',
  'ifelse(k > 2, lab, 0)', 'ifelse(lab > 0, "high", "low")', 'ifelse(x > 0, log(x), 0)',
  'ifelse(k == 1, "one", ifelse(k == 2, "two", NA))', 'ifelse(test = k > 2, yes = 1, no = 0)',
  'ifelse(no = 0, k > 2, x)', 'I(lab < 0 | k > 2)', 'I(k > 2 | lab < 0)', 'I(lab < 0 & k > 2)',
  'I(!(lab < 0 & k > 2))', 'xor(k > 2, lab > 0)', 'pmax(lab, 0)', 'pmin(lab, x, na.rm = TRUE)',
  'as.numeric(sex == "F")', 'as.integer(age > 50)', 'as.integer(2 * x)', 'as.logical(k - 1)',
  '(age > 50)', '(age > 50):x', '(age > 50 & sex == "F")', '(age > 60 | k == 1)',
  'I(x * !(k > 2))', 'I(-x^2)', 'I(2^-x)', 'I(age - mean(age))', 'I(age > median(age))',
  'I(abs(age - mean(age, trim = 0.1)) > sd(age))', 'I(pmin(x / IQR(x), 1))', 'I(x > mad(x))',
  'log(age - min(age) + 1)', 'I(x > quantile(x, 0.3, type = 6))', 'I(scale(age)^2)',
  'I(age %/% 10)', 'I(-age %% 7)', 'round(x, digits = 1)', 'round(x, 2)', 'round(age, -1)',
  'signif(x, 1)', 'ceiling(x) + trunc(2 * x) + sign(lab)', 'log(age, base = 2)', 'log1p(visits)',
  'sin(2 * pi * age / 12)', 'plogis(x) + pnorm(x) + atan(x)', 'cbind(x, age)',
  'factor(lab > 0, exclude = NULL)', 'C(factor(g), "contr.sum")', 'pnorm(age, 50, sd = 10)',
  'offset(x)', 'offset(log(age)) + offset(lab) + k', '(k + offset(x)) * sex', '(x + k + sex)^2 - k:x'
)
fit <- function(term) {
  model <- suppressWarnings(lm(paste("y ~ A +", term), data, na.action = na.exclude))
  signif(unname(fitted(model)), 12)
}
lines <- vapply(terms, function(term) {
  values <- jsonlite::toJSON(fit(term), digits = NA, na = "null")
  paste0(jsonlite::toJSON(term, auto_unbox = TRUE), ": ", values)
}, "")
writeLines(c("{", paste(lines, collapse = ",\n"), "}"), "formulas.json")
