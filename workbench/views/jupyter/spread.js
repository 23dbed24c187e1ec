// The page's half of spread.py. Names are only ever set as text.

const WIDTH = 900, LEFT = 78, RIGHT = 770, BARS_LEFT = 784, BARS_WIDTH = 66, BAND = 24, SCALE = 170;
const REDRAW_MILLISECONDS = 2000; // A cell that is moved is removed, and then drawn again.
const COLOURS = ["#e0202b", "#e8710a", "#b23fd9", "#14a394", "#d6459b", "#8a6d1f"];

function element(tag, attributes, ...children) {
  const isSvg = ["svg", "circle", "line", "rect", "text", "title"].includes(tag);
  const made = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const counted = (amount) => amount.toLocaleString("en");

function colour(content, group) {
  if (group < 0) return "#2f7df6";
  return { inconclusive: "#dba300", unreadable: "#6b7280" }[content.groups[group].words] ?? COLOURS[group % COLOURS.length];
}

// Errors that a log scale has no place for get a band of their own, above or below it.
function plot(content) {
  const [low, high] = content.powers, parts = [];
  const text = (x, y, anchor, words) => parts.push(element("text", { x, y: y + 4, "text-anchor": anchor }, words));
  const rule = (y, label) => {
    parts.push(element("line", { x1: LEFT, x2: RIGHT, y1: y, y2: y }));
    text(LEFT - 10, y, "end", label);
  };
  const tallest = Math.max(...content.bars, content.equal, content.unbounded, content.unknown);
  const bar = (y, height, amount) => {
    const width = Math.max(1, (amount / tallest) * BARS_WIDTH);
    if (amount) parts.push(element("rect", { x: BARS_LEFT, y, width, height }, element("title", {}, counted(amount))));
    return width;
  };
  let bottom = content.compared ? 22 : 2;
  const band = (label, amount) => {
    if (!amount) return null;
    const y = (bottom += BAND) - BAND / 2;
    rule(y, label);
    text(BARS_LEFT + bar(y - 4, 8, amount) + 4, y, "start", counted(amount));
    return y;
  };
  if (content.compared) text(0, 8, "start", "relative error of the worst output");
  const unknown = band("not known", content.unknown);
  const unbounded = band(content.compared ? "Inf" : "fails", content.unbounded);
  const top = bottom + 12, onTheScale = (power) => top + (SCALE * (high - power)) / (high - low);
  if (content.bars.length) {
    for (let power = high; power >= low; power -= Math.ceil((high - low) / 7)) rule(onTheScale(power), `1e${power}`);
    const height = SCALE / content.bars.length;
    content.bars.forEach((amount, at) => bar(top + SCALE - (at + 1) * height, height - 1, amount));
    bottom = top + SCALE + 12;
  }
  const equal = band(content.compared ? "0" : "passes", content.equal);

  const last = content.total - 1, across = (position) => LEFT + 6 + ((RIGHT - LEFT - 12) * position) / (last || 1);
  for (const position of new Set([0, 1, 2, 3, 4].map((part) => Math.round((last * part) / 4)))) {
    text(across(position), bottom + 8, "middle", String(position));
  }
  text(LEFT - 10, bottom + 8, "end", "sample");
  for (const [position, error, group] of content.dots) {
    const cy = error === null ? unknown : error === "Inf" ? unbounded : error ? onTheScale(Math.log10(error)) : equal;
    const size = typeof error === "number" && content.compared ? `, error ${error.toPrecision(2)}` : "";
    const title = element("title", {}, `Sample ${position}${size}: ${group < 0 ? "passes" : content.groups[group].words}`);
    const look = { r: group < 0 ? 2.5 : 3.5, fill: colour(content, group), "fill-opacity": group < 0 ? 0.5 : 0.9 };
    parts.push(element("circle", { cx: across(position), cy, ...look, "data-position": position }, title));
  }
  return element("svg", { viewBox: `0 0 ${WIDTH} ${bottom + 20}`, role: "img", "aria-label": "The error of each sample" }, ...parts);
}

function buttons(positions, total) {
  const made = positions.map((position) => element("button", { "data-position": position }, String(position)));
  return total > positions.length ? [...made, " …"] : made;
}

function draw({ model, el, host, signal }) {
  const content = model.get("_content");
  const groups = content.groups.map((group, at) =>
    element(
      "div",
      { class: "wb-scan-group", style: `border-color: ${colour(content, at)}` },
      element("b", {}, `${counted(group.count)} ${group.words}`),
      ...buttons(group.positions, group.count),
      element("p", {}, `Sample ${group.positions[0]}: ${group.message}`),
    ),
  );
  const thinned = content.dots.length < content.total ? `${counted(content.dots.length)} are drawn, and the bars count all. ` : "";
  const status = element("p", { role: "status" }, content.total ? `${thinned}Click a sample to open it.` : "");
  const slot = element("div", {});
  const page = element(
    "div",
    { class: "wb-scan", "data-workbench-ready": "" },
    element("div", { class: `wb-scan-headline wb-scan-${content.status}` }, content.headline),
    ...groups,
    ...(content.total ? [plot(content)] : []),
    ...(content.worst.length ? [element("div", {}, element("b", {}, "Worst"), ...buttons(content.worst, 0))] : []),
    ...content.remarks.map((remark) => element("p", {}, remark)),
    status,
  );
  el.append(page, slot);

  page.addEventListener("click", (event) => {
    const position = event.target.closest("[data-position]")?.dataset.position;
    if (position === undefined) return;
    for (const each of page.querySelectorAll("[data-position]")) each.classList.toggle("wb-scan-chosen", each.dataset.position === position);
    status.textContent = `Opening sample ${position}. The kernel has to be free for that.`;
    model.send({ kind: "open", position: Number(position) });
  });
  model.on("msg:custom", (message) => {
    if (message.text) status.textContent = message.text;
  });

  let shown;
  async function showTheViewer() {
    shown?.abort();
    const own = (shown = new AbortController()), inner = element("div", {}), reference = model.get("_viewer");
    slot.replaceChildren(inner);
    const viewer = reference && (await host.getWidget(reference));
    if (viewer && !own.signal.aborted) await viewer.render({ el: inner, signal: AbortSignal.any([signal, own.signal]) });
  }
  model.on("change:_viewer", showTheViewer);
  showTheViewer();
}

// It tells the kernel whether it is shown: see visibility.py.
export default function widget() {
  let views = 0, tell;
  return {
    initialize({ model }) {
      tell = (kind) => {
        try {
          model.send({ kind });
        } catch {} // The kernel is gone.
      };
      model.on("msg:custom", ({ rollCall }) => {
        if (rollCall) setTimeout(() => tell(views ? "drawn" : "absent"), views ? 0 : REDRAW_MILLISECONDS);
      });
    },
    render(context) {
      if (!context.signal.aborted && ++views === 1) tell("drawn");
      context.signal.addEventListener("abort", () => --views || tell("removed"));
      draw(context);
    },
  };
}
