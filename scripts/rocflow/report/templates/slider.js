"use strict";

function initSlider(form) {
  const curves = JSON.parse(form.querySelector("script").textContent);
  const { model, point, threshold, probability, nearest } = form.elements;
  const formatRate = (count, total) => (total ? (count / total).toFixed(3) : "–");
  const formatCount = (n) => n.toLocaleString("en", Number.isInteger(n) ? {} : { maximumSignificantDigits: 5 });
  const getCoordinates = ({ tp, fp }, i) => [(100 * fp[i]) / fp.at(-1), 100 - (100 * tp[i]) / tp.at(-1)];
  const getCurve = () => curves[model.selectedIndex];
  // Stops start with no row predicted positive, but the range input starts at the lowest threshold.
  const flipIndex = (i) => (getCurve().is_lower_positive ? i : point.max - i);

  function showStop(i) {
    const { tp: tps, fp: fps, thresholds } = getCurve();
    const tp = tps[i];
    const fp = fps[i];
    const fn = tps.at(-1) - tp;
    const tn = fps.at(-1) - fp;
    const outputs = {
      tp: formatCount(tp), fp: formatCount(fp), fn: formatCount(fn), tn: formatCount(tn),
      sensitivity: formatRate(tp, tp + fn),
      specificity: formatRate(tn, tn + fp),
      ppv: formatRate(tp, tp + fp),
      npv: formatRate(tn, tn + fn),
      nearest: "",
    };
    for (const [name, value] of Object.entries(outputs)) form.elements[name].value = value;
    point.value = flipIndex(i);
    point.ariaValueText = thresholds[i] ?? "infinite";
    const [x, y] = getCoordinates(getCurve(), i);
    form.querySelector("circle").setAttribute("cx", x);
    form.querySelector("circle").setAttribute("cy", y);
  }

  /** Show a logit threshold as the probability that the CSV files hold. */
  function showProbability(logit) {
    const value = 1 / (1 + Math.exp(getCurve().is_lower_positive ? logit : -logit));
    probability.value = isNaN(value) ? "" : value;
  }

  function moveToStop(i) {
    showStop(i);
    threshold.value = getCurve().thresholds[i] ?? "";
    showProbability(threshold.valueAsNumber);
  }

  const isSelected = (score, value) => score !== null && (getCurve().is_lower_positive ? score <= value : score >= value);

  /** Return the index of the last stop whose rows are all selected by the threshold `value`. */
  function findStopIndex(value) {
    return Math.max(0, getCurve().strictest_thresholds.findLastIndex((limit) => isSelected(limit, value)));
  }

  /** Show the counts at `value`, which may be stricter than the user's by up to `tolerance`. */
  function showCountsAt(value, tolerance = 0) {
    if (isNaN(value)) return;
    const step = getCurve().is_lower_positive ? tolerance : -tolerance;
    const i = findStopIndex(value + step);
    showStop(i);
    const stopThreshold = getCurve().thresholds[i];
    if (stopThreshold !== null && !isSelected(value - step, stopThreshold)) nearest.value = `Counted at ${stopThreshold}, the next stored threshold.`;
  }

  function showTypedThreshold() {
    showCountsAt(threshold.valueAsNumber);
    showProbability(threshold.valueAsNumber);
  }

  function showTypedProbability() {
    const toLogit = (p) => Math.log(p) - Math.log1p(-p);
    const typedValue = probability.valueAsNumber;
    // Allow for the rounding of the sigmoid, which grows towards 1.
    const low = toLogit(typedValue * (1 - 2 * Number.EPSILON));
    const high = toLogit(typedValue * (1 - Number.EPSILON / 2));
    const logit = getCurve().is_lower_positive ? -high : high;
    threshold.value = isFinite(logit) ? logit : "";
    showCountsAt(logit, (high - low || 0) + 2e-12);
  }

  function showModel() {
    const coordinates = getCurve().tp.map((_, i) => getCoordinates(getCurve(), i));
    const distances = coordinates.map(([x, y]) => x + y); // smallest at Youden's point
    form.querySelector("polyline").setAttribute("points", coordinates.join(" "));
    form.style.setProperty("--c", model.selectedOptions[0].dataset.colour);
    form.elements.unit.value = `${getCurve().unit} ${getCurve().is_lower_positive ? "≤" : "≥"}`;
    probability.parentElement.hidden = !getCurve().is_logit;
    point.max = coordinates.length - 1;
    moveToStop(distances.indexOf(Math.min(...distances)));
  }

  for (const row of form.parentElement.querySelectorAll("tr[data-threshold]")) {
    addButtonRole(row.querySelector(".threshold span"));
    row.addEventListener("click", () => {
      model.selectedIndex = row.dataset.model;
      showModel();
      moveToStop(findStopIndex(Number(row.dataset.threshold)));
      form.scrollIntoView({ block: "nearest" });
    });
  }
  model.addEventListener("change", showModel);
  point.addEventListener("input", () => moveToStop(flipIndex(point.valueAsNumber)));
  threshold.addEventListener("input", showTypedThreshold);
  probability.addEventListener("input", showTypedProbability);
  form.addEventListener("submit", (event) => event.preventDefault());
  showModel();
  form.hidden = false;
}

document.querySelectorAll(".slider").forEach(initSlider);
