// Filter and sort the class table.
const table = document.querySelector("#classes");
const rows = [...table.tBodies[0].rows];

// Ignore case, accents and separators, so that "jose maria" matches José_María.
const normalizeLabel = (text) =>
  text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f\s_-]/g, "");

document.querySelector("#class-filter")?.addEventListener("input", ({ target }) => {
  const query = normalizeLabel(target.value);
  for (const row of rows) row.hidden = !normalizeLabel(row.cells[0].textContent).includes(query);
});

const headers = [...table.tHead.rows[0].cells];
const collator = new Intl.Collator(undefined, { numeric: true });
for (const [columnIndex, header] of headers.entries()) {
  header.addEventListener("click", () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const otherHeader of headers) otherHeader.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const compareCells = (a, b) =>
      columnIndex
        ? a.dataset.value - b.dataset.value
        : collator.compare(a.textContent, b.textContent);
    rows.sort((a, b) => sign * compareCells(a.cells[columnIndex], b.cells[columnIndex]));
    table.tBodies[0].append(...rows);
  });
}
