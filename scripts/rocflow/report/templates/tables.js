"use strict";

const MAX_EXPANDED_ROWS = 50; // a longer table is initially collapsed
const COLLAPSED_ROW_COUNT = 25; // must match the .collapsed rule in page.css
const compareNames = new Intl.Collator("en", { numeric: true }).compare;

function createButton(label, onClick) {
  const button = Object.assign(document.createElement("button"), { textContent: label, type: "button" });
  button.addEventListener("click", () => onClick(button));
  return button;
}

function createToolbar(...buttons) {
  const container = Object.assign(document.createElement("div"), { className: "toolbar" });
  container.append(...buttons);
  return container;
}

/** Give `element` the role and keyboard behaviour of a <button>. */
function addButtonRole(element) {
  Object.assign(element, { role: "button", tabIndex: 0 });
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    element.click();
  });
}

function downloadBlob(name, blob) {
  const link = Object.assign(document.createElement("a"), { download: name, href: URL.createObjectURL(blob) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** Sort the table by the column of `header`. Undefined values sort last in both directions. */
function sortByColumn(header) {
  const oppositeOrder = { ascending: "descending", descending: "ascending" };
  const order = oppositeOrder[header.getAttribute("aria-sort")] ?? header.dataset.first;
  for (const cell of header.parentElement.cells) cell.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", order);

  const sign = order === "ascending" ? 1 : -1;
  const compare = (a, b) => {
    const [x, y] = [a, b].map((cell) => parseFloat(cell.dataset.order ?? cell.dataset.value));
    if (isNaN(x) && isNaN(y)) return sign * compareNames(a.textContent, b.textContent);
    return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : sign * (x - y);
  };
  const body = header.closest("table").tBodies[0];
  const column = header.cellIndex;
  body.append(...[...body.rows].sort((a, b) => compare(a.cells[column], b.cells[column])));
}

/** Return the text of `cell` on one line, with shortened names expanded. */
function getPlainText(cell) {
  const clone = cell.cloneNode(true);
  for (const name of clone.querySelectorAll("bdi[title]")) name.textContent = name.title;
  return clone.textContent.replace(/\s+/g, " ").trim();
}

/** Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula. */
function escapeFormula(text) {
  return /^[-+=@]/.test(text) && isNaN(text) ? `'${text}` : text;
}

/** Return the `rows` that the slice filter has not hidden. */
function getMatchingRows(rows) {
  return [...rows].filter((row) => !row.hidden);
}

/** Return `table` as CSV. An estimate becomes three columns: its value and its interval's limits. */
function formatCsv(table) {
  const rows = getMatchingRows(table.tBodies[0].rows);
  const getNumbers = (cell) => cell?.dataset.value?.split(" ").map((n) => (n === "nan" ? "" : n));
  const columns = [...table.tHead.rows[0].cells].flatMap((header, columnIndex) => {
    const name = getPlainText(header);
    const cells = rows.map((row) => row.cells[columnIndex]);
    if (![...table.tBodies[0].rows].some((row) => getNumbers(row.cells[columnIndex])?.length === 3)) {
      const getText = (cell) => (cell ? escapeFormula(getPlainText(cell)).replace(/^–$/, "") : "");
      return [[escapeFormula(name), ...cells.map((cell) => getNumbers(cell)?.[0] ?? getText(cell))]];
    }
    return ["", " low", " high"].map((suffix, i) => [escapeFormula(name + suffix), ...cells.map((cell) => getNumbers(cell)?.[i] ?? "")]);
  });
  const quoteField = (text) => (/[",]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
  return columns[0].map((_, row) => columns.map((column) => quoteField(column[row])).join(",") + "\n").join("");
}

/** Copy `table` to the clipboard without styles, so that it adopts those of the target document. */
async function copyTable(table, copyButton) {
  const plainTable = document.createElement("table");
  for (const row of getMatchingRows(table.rows)) {
    plainTable.insertRow().append(
      ...[...row.cells].map((cell) => Object.assign(document.createElement(cell.tagName), { textContent: getPlainText(cell) })),
    );
  }
  const lines = [...plainTable.rows].map((row) => [...row.cells].map((cell) => escapeFormula(cell.textContent)).join("\t"));
  await navigator.clipboard.write([new ClipboardItem({ "text/html": plainTable.outerHTML, "text/plain": lines.join("\n") })]);
  copyButton.textContent = "Copied";
  setTimeout(() => (copyButton.textContent = "Copy"), 1500);
}

function initTable(table) {
  for (const header of table.querySelectorAll("th[data-first]")) {
    addButtonRole(header.firstElementChild);
    header.addEventListener("click", () => sortByColumn(header));
  }
  const createCsvBlob = () => new Blob(["\ufeff", formatCsv(table)], { type: "text/csv" });
  const toolbar = createToolbar(createButton("Save CSV", () => downloadBlob(`${table.dataset.name}.csv`, createCsvBlob())));
  if (navigator.clipboard) toolbar.prepend(createButton("Copy", (copyButton) => copyTable(table, copyButton)));
  table.parentElement.after(toolbar);

  const rowCount = table.tBodies[0].rows.length;
  if (rowCount <= MAX_EXPANDED_ROWS) return;
  table.classList.add("collapsed");
  const rowLimitNote = Object.assign(document.createElement("p"), { className: "note row-limit" });
  function expandTable() {
    table.classList.remove("collapsed");
    rowLimitNote.remove();
  }
  rowLimitNote.append(`These are the first ${COLLAPSED_ROW_COUNT} of ${rowCount.toLocaleString("en")} rows. `, createButton("Show all", expandTable));
  toolbar.after(rowLimitNote);
}

/** Filter every model's slice table to the slices whose names contain the typed text. */
function initSliceFilter(filterLabel) {
  filterLabel.hidden = false;
  filterLabel.addEventListener("input", ({ target }) => {
    const query = target.value.trim().toLowerCase();
    filterLabel.parentElement.classList.toggle("filtered", query !== "");
    for (const row of filterLabel.parentElement.querySelectorAll("tbody tr")) {
      row.hidden = !getPlainText(row.cells[0]).toLowerCase().includes(query);
    }
  });
}

document.querySelectorAll("table[data-name]").forEach(initTable);
document.querySelectorAll(".slice-filter").forEach(initSliceFilter);
// Browsers do not scroll to a focused element that is already partly visible.
addEventListener("focusin", ({ target }) => {
  if (target.matches("table :focus-visible")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
});
