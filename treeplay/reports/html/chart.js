// This script holds what all charts share: axes, tooltips, zoom, the keyboard and touch.
//
// A subclass of Chart implements `figure()`, which returns what Plotly draws. It must also set
//   - `this.x` and `this.y`, the visible ranges, as logarithms on a log axis;
//   - `this.targets`, the places that the pointer and the arrow keys can select. Each target is
//     {x, to, y, describe(), open()}, of which `to`, `y` and `open` are optional.
// It may implement `clearChoice()`, to undo whatever else narrowed the view when the zoom is reset.
const MARGIN = { l: 46, r: 16, t: 18 };
const PLOTLY_CONFIG = {
  displayModeBar: false,
  showSendToCloud: false,
  showTips: false,
  doubleClick: false,
  showAxisDragHandles: false,
};
const CHARACTER_PX = 6.6;  // about the width of one character of a label
const charts = [];
const tooltip = document.getElementById("tip");
const resetButton = document.getElementById("reset");
let activeChart;  // the chart that last showed the tooltip

const colour = name => getComputedStyle(document.body).getPropertyValue("--" + name).trim();
// Math.min(...values) would overflow the stack on a large array.
const minOf = values => values.reduce((a, b) => Math.min(a, b), Infinity);
const maxOf = values => values.reduce((a, b) => Math.max(a, b), -Infinity);
const isTouch = event => event?.pointerType === "touch";
const scaled = (value, axis) => (axis.log ? Math.log10(value) : value);
// Plotly interprets tags and %{templates} in text, so all of a user's text must pass through this.
const escapeForPlotly = text => text.replace(/[&<>%$]/g, sign => `&#${sign.charCodeAt(0)};`);

// Return the item with the smallest distance, or undefined if none is within `maxDistance`.
function nearest(items, distanceOf, maxDistance = Infinity) {
  const distances = items.map(distanceOf);
  const shortest = minOf(distances);
  return shortest <= maxDistance ? items[distances.indexOf(shortest)] : undefined;
}

// Format a value of this axis for a tooltip.
function formatValue(value, { unit = "", names, span } = {}) {
  if (value == null) return "unknown";
  if (unit === "share") return (100 * value).toFixed(1) + "%";
  if (unit === "change") return (value > 0 ? "+" : "") + (100 * value).toFixed(2) + "%";
  if (names) return names[value];
  const maximumFractionDigits = Math.abs(value) >= 100 && !span ? 0 : 2;
  return `${value.toLocaleString("en-US", { maximumFractionDigits })} ${unit}`.trim();
}

function tickFormat(axis, low, high) {
  if (axis.unit === "share") return ".2~%";
  if (axis.unit === "change") return "+.2~%";
  if (!axis.log) return "";
  return high > 4 && low > -1 ? "~s" : ",~r";
}

// Return Plotly's layout for an axis that is `pixels` long.
function axisLayout(axis, [low, high], pixels, pixelsPerTick) {
  const layout = {
    type: axis.log ? "log" : "linear",
    range: [low, high],
    zeroline: false,
    gridcolor: colour("rule"),
    tickangle: 0,
    ticklabelstandoff: 4,
    nticks: Math.ceil(pixels / pixelsPerTick),
    tickformat: tickFormat(axis, low, high),
    ticksuffix: axis.span ? " s" : "",
    separatethousands: true,
  };
  if (axis.log && high - low > 0.7) {
    // A wide range gets a tick at each power of ten, and a narrower one also at 2 and 5.
    layout.dtick = high - low > 2.5 ? 1 : "D2";
  }
  return layout;
}

// Return the labels that can be written without covering an earlier one.
function withoutOverlaps(labels) {
  const overlap = (a, b) =>
    Math.abs(a.left - b.left) < (CHARACTER_PX * (a.text + b.text).length) / 2 + 4 &&
    Math.abs(a.top - b.top) < 13;
  const placed = [];
  for (const label of labels) {
    if (!placed.some(other => overlap(label, other))) placed.push(label);
  }
  return placed;
}

// Zoom a chart to these ranges. All charts with a time axis zoom together.
function zoom(chart, zoomX, zoomY) {
  const linked = chart.spec.x.span ? charts.filter(other => other.spec.x.span) : [chart];
  applyZoom(linked, zoomX, zoomY);
  resetButton.hidden = false;
}

function resetZoom() {
  const zoomed = charts.filter(chart => chart.zoomX);
  zoomed.forEach(chart => chart.clearChoice?.());
  applyZoom(zoomed);
  resetButton.hidden = true;
}

function applyZoom(changed, zoomX, zoomY) {
  changed.forEach(chart => Object.assign(chart, { zoomX, zoomY, page: 0 }));
  tooltip.hidden = true;
  redraw(changed);
}

// Redraw the charts one at a time, since drawing them all at once would freeze the page. Those in
// view go first. `ariaBusy` marks the charts that are waiting.
async function redraw(stale) {
  const waiting = () => charts.filter(chart => chart.host.ariaBusy);
  const distanceFromView = ({ host }) =>
    host.matches(":hover, :focus") ? 0 : Math.abs(host.getBoundingClientRect().top);
  const isAlreadyRunning = waiting().length > 0;
  stale.forEach(chart => (chart.host.ariaBusy = true));
  if (isAlreadyRunning) return;
  while (waiting().length) {
    await new Promise(resume => setTimeout(resume));
    const next = nearest(waiting(), distanceFromView);
    next.draw().catch(reportError);
    next.host.ariaBusy = null;
  }
}

// Return one row of the tooltip. `row` is a text, or [text, the name of a colour].
function tooltipRow(row) {
  const [text, swatch] = [row].flat();
  const element = document.createElement("div");
  element.textContent = text;
  if (swatch) {
    element.className = "key";
    element.style = `--swatch: var(--${swatch})`;
  }
  return element;
}

class Chart {
  // `host` is the element to draw in, and `spec` is the data that `plot` in charts.py embedded.
  constructor(host, spec) {
    Object.assign(this, { host, spec, targets: [], resetAt: 0 });
    const pixelsOf = ({ clientX, clientY }) => {
      const [left, top] = this.origin();
      return [clientX - left, clientY - top];
    };
    const xOf = event => this.x[0] + ((this.x[1] - this.x[0]) * pixelsOf(event)[0]) / this.width;
    const pointAt = event => this.select(this.targetAt(...pixelsOf(event)), ...pixelsOf(event));

    host.onpointermove = event => {
      if (!isTouch(event)) pointAt(event);
    };
    host.onmouseleave = host.onblur = () => {
      if (activeChart === this) this.select();
    };
    host.onclick = event => {
      // The click that completes a double-click must not open anything.
      if (isTouch(this.pointerDown) || Date.now() - this.resetAt <= 300) return;
      this.targetAt(...pixelsOf(event))?.open?.();
    };
    host.onkeydown = event => {
      if (!(event.ctrlKey || event.metaKey || event.altKey)) this.handleKey(event.key);
    };
    // Plotly's touch handling would stop a finger from scrolling the page. It is therefore
    // bypassed, and a sideways swipe zooms instead.
    host.addEventListener("touchstart", event => event.stopPropagation(), true);
    host.onpointerdown = event => {
      this.pointerDown = event;
      // A tap would also send mouse events, and Plotly would take two taps for a double-click.
      if (isTouch(event)) event.preventDefault();
      else pointAt(event);
    };
    host.onpointerup = event => {
      if (!isTouch(event)) return;
      if (Math.abs(event.clientX - this.pointerDown.clientX) > 20) {
        zoom(this, [this.pointerDown, event].map(xOf).sort((a, b) => a - b));
      } else {
        this.tap(...pixelsOf(event));
      }
    };
  }

  // A finger cannot hover, so a first tap shows a target's figures, and only a second opens it.
  tap(left, top) {
    const target = this.targetAt(left, top);
    if (target?.open && target === this.selected && !tooltip.hidden) target.open();
    else this.select(target, left, top, target?.open && "Tap again to open it.");
  }

  // Return the top left corner of the plotting area, in window coordinates.
  origin() {
    const box = this.host.getBoundingClientRect();
    return [box.left + MARGIN.l, box.top + MARGIN.t];
  }

  // These two convert a value into pixels from that corner.
  left(x) {
    return (this.width * (scaled(x, this.spec.x) - this.x[0])) / (this.x[1] - this.x[0]);
  }

  top(y) {
    return (this.height * (this.y[1] - scaled(y, this.spec.y))) / (this.y[1] - this.y[0]);
  }

  async draw() {
    const { host, spec: { x, y } } = this;
    const { clientWidth: width, clientHeight: height } = host;
    const isFirstDraw = !host.layout;
    const title = { text: x.span ? "" : x.unit, font: { size: 11 } };
    const margin = { ...MARGIN, b: title.text ? 42 : 24 };
    this.width = width - margin.l - margin.r;
    this.height = height - margin.t - margin.b;

    const { data, shapes, labels, xaxis, yaxis } = this.figure();
    if (x.span && this.x[0] < 0) {
      // The measurement window starts at time 0, so everything before it is shaded.
      shapes.push({
        x0: this.x[0], x1: 0, yref: "paper", y0: 0, y1: 1,
        layer: "below", fillcolor: colour("tint"), line: { width: 0 },
      });
      labels.push({ text: "unmeasured", left: 32, top: 0 });
    }
    const annotations = withoutOverlaps(labels).map(({ text, left, top }) => ({
      text: escapeForPlotly(text), showarrow: false,
      xref: "paper", x: left / this.width, xanchor: left > this.width - 20 ? "right" : "center",
      yref: "paper", y: 1 - top / this.height, yanchor: "bottom",
    }));
    const layout = {
      width, height, margin, shapes, annotations, showlegend: false, hovermode: false,
      paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: getComputedStyle(host).fontFamily, size: 11, color: colour("muted") },
      xaxis: {
        ...axisLayout(x, this.x, this.width, 50), showgrid: false, linecolor: colour("rule"), title,
        ...xaxis,
      },
      yaxis: { ...axisLayout(y, this.y, this.height, 28), ...yaxis },
    };
    await Plotly.react(host, data, layout, PLOTLY_CONFIG);
    if (!isFirstDraw) return;

    host.on("plotly_relayout", changes => {
      if (!Object.keys(changes).length) return;
      zoom(this, host.layout.xaxis.range, yaxis.fixedrange ? null : host.layout.yaxis.range);
    });
    host.on("plotly_doubleclick", () => {
      this.resetAt = Date.now();
      resetZoom();
    });
  }

  // Return the target nearest to a position in pixels. A target without a y stands for a whole
  // column of the chart, and is never too far away.
  targetAt(left, top, targets = this.targets, maxPixels = 30) {
    const distanceOf = ({ x, to = x, y }) => {
      const sideways = Math.max(this.left(x) - left, left - this.left(to), 0);
      return y == null ? sideways / this.width : sideways + Math.abs(this.top(y) - top);
    };
    return nearest(targets, distanceOf, maxPixels);
  }

  // Show a target's tooltip near a position in pixels, or hide the tooltip if there is no target.
  select(target, left, top, hint) {
    if (activeChart !== this) activeChart?.select();
    activeChart = this;
    this.selected = target;
    tooltip.hidden = !target;
    this.host.classList.toggle("opens", Boolean(target?.open));
    const isColumn = target && target.y == null;
    this.host.style.backgroundPositionX = isColumn ? MARGIN.l + this.left(target.x) + "px" : "";
    const rows = [...(target?.describe() ?? []), hint];
    tooltip.replaceChildren(...rows.filter(Boolean).map(tooltipRow));

    const [originX, originY] = this.origin();
    const x = originX + left + 14;
    const y = originY + top + 14;
    const fitsOnTheRight = x + tooltip.offsetWidth < innerWidth;
    tooltip.style.left = Math.max(4, fitsOnTheRight ? x : x - 28 - tooltip.offsetWidth) + "px";
    tooltip.style.top = Math.min(y, innerHeight - tooltip.offsetHeight - 4) + "px";
  }

  handleKey(key) {
    if (key === "ArrowLeft") this.selectNeighbour(-1);
    else if (key === "ArrowRight") this.selectNeighbour(1);
    else if (key === "+" || key === "=") this.zoomBy(0.5);
    else if (key === "-") this.zoomBy(2);
    else if (key === "Enter") this.selected?.open?.();
    else if (key === "Escape") resetZoom();
  }

  // Select the previous (-1) or the next (1) target. With none selected, start from that end.
  selectNeighbour(step) {
    const current = this.targets.indexOf(this.selected);
    const index = current < 0 ? Math.min(step, 0) : current + step;
    const next = this.targets.at(index % this.targets.length);
    if (next) this.selectInPlace(next);
  }

  // Select a target that the pointer is not on, and show the tooltip beside it.
  selectInPlace(target) {
    const top = target.y == null ? 0 : this.top(target.y);
    this.select(target, Math.max(this.left(target.x), 0), top);
  }

  // Multiply the visible range by `factor`, around the selected target or else the middle.
  zoomBy(factor) {
    const middle = (this.x[0] + this.x[1]) / 2;
    const centre = this.selected ? scaled(this.selected.x, this.spec.x) : middle;
    zoom(this, (this.zoomX ?? this.x).map(end => centre + (end - centre) * factor));
  }
}
