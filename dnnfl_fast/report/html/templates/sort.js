const names = new Intl.Collator(undefined, { numeric: true });
for (const head of document.querySelectorAll("th")) {
  head.onclick = () => {
    const numeric = head.classList.contains("number");
    const down = head.ariaSort ? head.ariaSort === "ascending" : numeric;
    for (const other of head.parentNode.cells) other.ariaSort = null;
    head.ariaSort = down ? "descending" : "ascending";
    const body = head.closest("table").tBodies[0];
    const key = ({ cells }) =>
      numeric ? cells[head.cellIndex].dataset.value : cells[head.cellIndex].textContent;
    const order = (a, b) => (down ? -1 : 1) * (numeric ? a - b || 0 : names.compare(a, b));
    // Cells without a value come last in both directions.
    body.append(...[...body.rows].sort((a, b) => !key(a) - !key(b) || order(key(a), key(b))));
  };
}
