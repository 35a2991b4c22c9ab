const WIDTH = 1200;
const COLOURS = 8;
const MOST_CARDS = 200;

const colour = (index) => `var(--c${Math.min(index, COLOURS - 1)})`;
const linear = (low, high, from, to) => (value) => from + ((value - low) / (high - low || 1)) * (to - from);
const extent = (values) => values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);
const short = (value) => String(Number(value.toPrecision(3)));
const label = (x, y, text, anchor = "start", more = {}) =>
  svg("text", { x, y, "text-anchor": anchor, "dominant-baseline": "middle", ...more }, text);
const gridLine = (x1, y1, x2, y2) => svg("line", { class: "grid", x1, y1, x2, y2 });
const canvas = (height, ...marks) => svg("svg", { viewBox: `0 0 ${WIDTH} ${height}`, role: "img" }, marks);

// A name's colour is its place in `order`. Those past the last colour share it.
function legend(order, used = order) {
  const titles = order.length > COLOURS ? [...order.slice(0, COLOURS - 1), "others"] : order;
  const colours = new Set(used.map((name) => colour(order.indexOf(name))));
  const entry = (title, index) =>
    colours.has(colour(index)) && html("span", {}, html("i", { style: `background: ${colour(index)}` }), title);
  return html("div", { class: "legend" }, titles.map(entry));
}

// Round values from `low` to `high`, about `count` of them.
function ticks(low, high, count) {
  const rough = (high - low || 1) / count;
  const step = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((size) => size >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

function islands(list) {
  const title = (island) => `${island.index} · ${island.provider === "wgpu" ? "GPU" : "CPU"} · ${island.size}`;
  const arrow = (bytes) => html("div", { class: "arrow" }, bytes);
  const cards = list.slice(0, MOST_CARDS).map((island, index) => {
    const parts = [html("b", {}, title(island)), html("div", {}, island.detail), html("small", {}, island.span)];
    const card = html("div", { class: `island ${island.provider}` }, parts);
    if (island.provider === "wgpu") return [arrow(island.upload), card, arrow(island.readback)];
    return [list[index - 1]?.provider === "cpu" && arrow(""), card];
  });
  const strip = list.map((island) =>
    withTip(html("div", { class: island.provider, style: `flex: ${island.weight}` }), title(island), island.detail),
  );
  const rest = list.length > MOST_CARDS && `and ${list.length - MOST_CARDS} more in the table below`;
  return [html("div", { class: "strip" }, strip), html("div", { class: "scroll flow" }, cards, rest)];
}

function timeline({ spans, kernels }) {
  const [left, lane] = [96, 28];
  const lanes = [...new Set(spans.map((span) => span.part))];
  const end = spans.at(-1).start + spans.at(-1).seconds;
  const [unit, size] = end >= 1 ? ["s", 1] : end >= 1e-3 ? ["ms", 1e-3] : ["us", 1e-6];
  const x = linear(0, end, left, WIDTH - 24);
  const bottom = lanes.length * lane;
  const bar = (span) => {
    const width = x(span.start + span.seconds) - x(span.start);
    const place = { x: x(span.start), y: lanes.indexOf(span.part) * lane + 4, height: lane - 8, rx: 2 };
    const fill = span.kernel ? colour(kernels.indexOf(span.kernel)) : "var(--faint)";
    const mark = svg("rect", { class: "mark", ...place, width: width > 2 ? width - 1 : Math.max(width, 0.5), fill });
    return withTip(mark, span.name, span.kernel, span.time);
  };
  const axis = ticks(0, end, 10).map((t) => [
    gridLine(x(t), 0, x(t), bottom),
    label(x(t), bottom + 12, `${short(t / size)} ${unit}`, "middle"),
  ]);
  const names = lanes.map((name, index) => label(left - 10, (index + 0.5) * lane, name, "end"));
  return [canvas(bottom + 22, axis, names, spans.map(bar)), legend(kernels)];
}

function roofline({ points, roofs, memory, kernels }) {
  const [left, right, top, bottom] = [96, WIDTH - 24, 10, 290];
  const decades = (values) => {
    const [low, high] = extent(values.map(Math.log10));
    return [Math.floor(low - 0.05), high + 0.3];
  };
  const across = decades([...points.map((point) => point.x), ...roofs.map((roof) => roof.rate / memory.rate)]);
  const up = decades([...points.map((point) => point.y), ...roofs.map((roof) => roof.rate)]);
  const x = (value) => linear(...across, left, right)(Math.log10(value));
  const y = (value) => linear(...up, bottom, top)(Math.log10(value));
  const powers = ([low, high]) => Array.from({ length: Math.floor(high) - low + 1 }, (_, index) => 10 ** (low + index));
  const rate = (value) => (value >= 1e12 ? `${short(value / 1e12)} TOP/s` : `${short(value / 1e9)} GOP/s`);
  const axes = [
    powers(across).map((t) => [gridLine(x(t), top, x(t), bottom), label(x(t), bottom + 12, short(t), "middle")]),
    powers(up).map((t) => [gridLine(left, y(t), right, y(t)), label(left - 10, y(t), rate(t), "end")]),
    label((left + right) / 2, bottom + 28, "operations per byte", "middle"),
  ];
  const start = Math.max(10 ** across[0], 10 ** up[0] / memory.rate);
  const lines = roofs.map((roof) => [
    svg("path", {
      class: "roof",
      d: `M${x(start)},${y(start * memory.rate)} L${x(roof.rate / memory.rate)},${y(roof.rate)} H${right}`,
    }),
    label(right, y(roof.rate) - 10, roof.label, "end", { class: "strong" }),
  ]);
  const halfway = Math.sqrt((start * roofs[0].rate) / memory.rate);
  const slope = label(x(halfway), y(halfway * memory.rate) - 12, memory.label, "end", { class: "strong" });
  const slowest = extent(points.map((point) => point.seconds))[1] || 1;
  const dots = points.map((point) => {
    const look = { r: Math.max(2.5, 11 * Math.sqrt(point.seconds / slowest)), fill: colour(kernels.indexOf(point.kernel)) };
    const dot = svg("circle", { class: "mark", cx: x(point.x), cy: y(point.y), "fill-opacity": 0.7, ...look });
    return withTip(dot, point.name, point.detail);
  });
  return [canvas(bottom + 38, axes, lines, slope, dots), legend(kernels, points.map((point) => point.kernel))];
}

// SQNR by position in the graph. An exact tensor has none, and lies on a line of its own above the scale.
function curves({ names, series }) {
  const [left, right, exact, top, bottom] = [60, WIDTH - 24, 10, 36, 220];
  const drawn = Object.entries(series)
    .map(([name, values]) => [name, values.map((value, at) => [at, Number(value ?? NaN)]).filter(([, v]) => !isNaN(v))])
    .filter(([, points]) => points.length);
  const finite = drawn.flatMap(([, points]) => points.map(([, value]) => value)).filter(Number.isFinite);
  const [lowest, highest] = finite.length ? extent(finite) : [0, 50];
  const [low, high] = [Math.floor(lowest / 10) * 10, Math.floor(highest / 10) * 10 + 10];
  const x = linear(0, names.length - 1, left + 8, right);
  const y = (value) => (value === Infinity ? exact : linear(low, high, bottom, top)(Math.max(value, low)));
  const reading = (value) => (value === Infinity ? "exact" : `${short(value)} dB`);
  const axis = [...ticks(low, high, 6), Infinity].map((t) => [
    gridLine(left, y(t), right, y(t)),
    label(left - 10, y(t), reading(t), "end"),
  ]);
  const radius = names.length > 300 ? 1.5 : 3;
  const lines = drawn.map(([name, points], index) => [
    svg("polyline", { points: points.map(([at, v]) => `${x(at)},${y(v)}`).join(" "), fill: "none", stroke: colour(index) }),
    points.map(([at, value]) => {
      // The first series is drawn larger, so that it shows where the two agree.
      const dot = svg("circle", { class: "mark", cx: x(at), cy: y(value), r: radius + !index, fill: colour(index) });
      return withTip(dot, names[at], `${name}: ${reading(value)}`);
    }),
  ]);
  const order = label((left + right) / 2, bottom + 16, "tensors, in graph order", "middle");
  return [canvas(bottom + 26, axis, order, lines), legend(drawn.map(([name]) => name))];
}

function bars(items) {
  const [left, row, longest] = [400, 22, 58];
  const x = linear(0, extent(items.map((item) => item.value))[1], left, WIDTH - 70);
  const marks = items.map(({ name, value, label: reading }, index) => {
    const middle = (index + 0.5) * row;
    const place = { x: left, y: middle - 8, width: x(value) - left, height: 16, rx: 3 };
    return [
      label(left - 10, middle, name.length > longest ? `…${name.slice(-longest)}` : name, "end", { class: "strong" }),
      withTip(svg("rect", { class: "mark", ...place, fill: colour(0) }), name, reading),
      label(x(value) + 8, middle, reading),
    ];
  });
  return canvas(items.length * row, marks);
}

function chartSection(chart) {
  const draw = { islands, timeline, roofline, curves, bars }[chart.kind];
  return html("section", { "aria-label": `Chart: ${chart.title}` }, heading(chart), draw(chart.data));
}
