// Sorting and filtering work on every row, but only a page of them is in the document.
const PAGE_ROWS = 200;
const NARROW_COLUMNS = 5;
const collator = new Intl.Collator("en", { numeric: true });

// Empty cells go last in either direction.
function byColumn(index, isFigure, sign) {
  return (left, right) => {
    const [[leftText, leftValue], [rightText, rightValue]] = [left[index], right[index]];
    if (!leftText || !rightText) return !leftText - !rightText;
    return sign * (isFigure ? Number(leftValue) - Number(rightValue) || 0 : collator.compare(leftText, rightText));
  };
}

function cell([text], column) {
  if (column.clipped) return withTip(html("td", { class: "clipped" }, text), text);
  return html("td", column.figures ? { class: "figure" } : {}, text);
}

function tableSection(table) {
  const { columns } = table;
  let rows = table.rows;
  let limit = PAGE_ROWS;
  const filter = html("input", { type: "search", placeholder: "Filter", "aria-label": `Filter ${table.title}` });
  const body = html("tbody");
  const count = html("span");
  const more = html("button", { type: "button" }, "Show more");

  function draw() {
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = rows.filter((row) => words.every((word) => row.some(([text]) => text.toLowerCase().includes(word))));
    const shown = found.slice(0, limit);
    body.replaceChildren(...shown.map((row) => html("tr", {}, row.map((entry, index) => cell(entry, columns[index])))));
    count.textContent = shown.length < rows.length ? `${shown.length} of ${rows.length} rows ` : "";
    more.hidden = shown.length === found.length;
  }

  const headers = columns.map((column, index) => {
    const header = html("th", column.figures ? { class: "figure" } : {}, html("button", { type: "button" }, column.title));
    header.addEventListener("click", () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1;
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = sign > 0 ? "ascending" : "descending";
      rows = table.rows.toSorted(byColumn(index, column.figures, sign));
      draw();
    });
    return header;
  });
  filter.addEventListener("input", draw);
  more.addEventListener("click", () => {
    limit *= 2;
    draw();
  });
  draw();

  const isNarrow = columns.length <= NARROW_COLUMNS && rows.every((row) => row.every(([text]) => text.length < 32));
  return html(
    "section",
    { "aria-label": table.title, class: isNarrow ? "narrow" : "" },
    heading(table, filter),
    html("div", { class: "scroll" }, html("table", {}, html("thead", {}, html("tr", {}, headers)), body)),
    html("p", { class: "count" }, count, more),
  );
}
