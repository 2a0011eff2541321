# Writes expected.csv: pROC's values on the example's data. From the repository's root, run
#   Rscript tests/reference/proc/make_expected.R
suppressPackageStartupMessages(library(pROC))

read_npy <- function(name) {
  file <- file(file.path("examples/basic", name), "rb")
  on.exit(close(file))
  readBin(file, "raw", 8)
  header <- rawToChar(readBin(file, "raw", readBin(file, "integer", size = 2, endian = "little")))
  stopifnot(grepl("'fortran_order': False", header))
  type <- sub(".*'descr': '.(..)'.*", "\\1", header)
  shape <- as.integer(strsplit(sub(".*'shape': \\(([^)]*)\\).*", "\\1", header), ", *")[[1]])
  values <- readBin(
    file, if (startsWith(type, "f")) "double" else "integer", prod(shape),
    size = as.integer(substring(type, 2)), endian = "little"
  )
  matrix(as.double(values), nrow = shape[1], byrow = TRUE)
}

rows <- list()
add <- function(case, ...) {
  values <- c(...)
  rows[[length(rows) + 1]] <<- data.frame(case, quantity = names(values), value = sprintf("%.17g", values))
}

# Single measurements as markers of malignancy. Columns count from 0, as in NumPy.
x <- read_npy("breast_cancer_x.npy")
malignant <- as.integer(read_npy("breast_cancer_y.npy") == 0)
curve <- function(column, direction = "higher") {
  roc(malignant, x[, column + 1], levels = 0:1, direction = if (direction == "higher") "<" else ">")
}
for (marker in list(c(0, "higher"), c(1, "higher"), c(4, "higher"), c(27, "higher"), c(14, "lower"))) {
  found <- curve(as.integer(marker[1]), marker[2])
  interval <- ci.auc(found, method = "delong")
  youden <- coords(found, "best", best.method = "youden")
  points <- coords(found, "all")
  add(
    paste("marker", marker[1], marker[2]),
    auc = auc(found), variance = var(found, method = "delong"),
    low = interval[1], high = interval[3],
    partial_auc = auc(found, partial.auc = c(1, 0.8), partial.auc.correct = TRUE,
                      allow.invalid.partial.auc.correct = TRUE),
    youden = youden$sensitivity[1] + youden$specificity[1] - 1,
    sensitivity_at_specificity = max(points$sensitivity[points$specificity >= 0.9])
  )
}
for (pair in list(c(0, 27), c(1, 4))) {
  test <- roc.test(curve(pair[1]), curve(pair[2]), method = "delong", paired = TRUE)
  add(
    paste("pair", pair[1], pair[2]),
    z = unname(test$statistic), p_value = test$p.value, low = test$conf.int[1], high = test$conf.int[2]
  )
}

# Ten pixels as the scores of the ten digits. They have 17 values, so most pairs are tied.
pixels <- read_npy("digits_x.npy")[, c(30, 19, 62, 45, 33, 26, 46, 13, 27, 29) + 1]
digit <- read_npy("digits_y.npy")[, 1]
colnames(pixels) <- 0:9
add("digits", ovo = as.numeric(multiclass.roc(factor(digit), pixels, direction = ">")$auc))
for (class in c(0, 8)) {
  found <- roc(as.integer(digit == class), pixels[, class + 1], levels = 0:1, direction = "<")
  add(paste("digit", class), auc = auc(found), variance = var(found, method = "delong"))
}

out <- file("tests/reference/proc/expected.csv", "w")
writeLines(paste("# Made by make_expected.R with pROC", packageVersion("pROC")), out)
write.csv(do.call(rbind, rows), out, row.names = FALSE, quote = FALSE)
close(out)
