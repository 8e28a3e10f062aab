// What all charts share: axes, hover, zoom, keys and touch. A subclass gives `figure()`, which also
// sets the ranges `x` and `y` (as logarithms on a log axis) and the `stops`. Those are the places
// that the pointer and the keys can read, each as {x, to, y, describe(), open()}.
const MARGIN = { l: 46, r: 16, t: 18 }, charts = [];
const CONFIG = { displayModeBar: false, showSendToCloud: false, showTips: false, doubleClick: false, showAxisDragHandles: false };
const [tip, reset] = ["tip", "reset"].map(id => document.getElementById(id));

const colour = name => getComputedStyle(document.body).getPropertyValue("--" + name).trim();
const least = values => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = values => values.reduce((a, b) => Math.max(a, b), -Infinity);
const scaled = (value, axis) => (axis.log ? Math.log10(value) : value);
// Plotly reads tags and %{templates} in text. So a user's text reaches it only through here.
const inert = text => text.replace(/[&<>%$]/g, sign => `&#${sign.charCodeAt(0)};`);

function nearest(items, distance, within = Infinity) {
  const distances = items.map(distance), shortest = least(distances);
  return shortest <= within ? items[distances.indexOf(shortest)] : undefined;
}

function exact(value, { unit = "", names, span } = {}) {
  if (value == null) return "unknown";
  if (unit === "share") return (100 * value).toFixed(1) + "%";
  if (unit === "change") return (value > 0 ? "+" : "") + (100 * value).toFixed(2) + "%";
  const maximumFractionDigits = Math.abs(value) >= 100 && !span ? 0 : 2;
  return names ? names[value] : `${value.toLocaleString("en-US", { maximumFractionDigits })} ${unit}`.trim();
}

function axisLayout(axis, [low, high], pixels, tickPixels) {
  const names = axis.names?.map(name => (name.length > 14 ? "…" + name.slice(-13) : name));
  const every = names && Math.ceil(((high - low) * (14 + 6 * most(names.map(name => name.length)))) / pixels);
  const tickvals = names && [...names.keys()].filter(place => place % every === 0);
  return {
    type: axis.log ? "log" : "linear", range: [low, high], zeroline: false, gridcolor: colour("rule"),
    tickvals, ticktext: tickvals?.map(place => inert(names[place])), tickangle: 0, ticklabelstandoff: 4,
    nticks: Math.ceil(pixels / tickPixels), dtick: axis.log && high - low > 0.7 ? (high - low > 2.5 ? 1 : "D2") : undefined,
    tickformat: axis.unit === "share" ? ".2~%" : axis.unit === "change" ? "+.2~%" : !axis.log ? "" : high > 4 && low > -1 ? "~s" : ",~r",
    ticksuffix: axis.span ? " s" : "", separatethousands: true,
  };
}

// The time charts zoom together. With no arguments, every chart zooms out.
function zoom(chart, zoomX, zoomY) {
  const changed = charts.filter(each => (chart ? each === chart || (each.spec.x.span && chart.spec.x.span) : each.zoomX));
  changed.forEach(each => Object.assign(each, { zoomX, zoomY, page: 0 }));
  [tip.hidden, reset.hidden] = [true, !chart];
  redraw(changed);
}

// Drawing them all at once would freeze the page. So they take turns, and those in view go first.
async function redraw(stale) {
  const waiting = () => charts.filter(chart => chart.host.ariaBusy), isRunning = waiting().length > 0;
  stale.forEach(chart => (chart.host.ariaBusy = true));
  while (!isRunning && waiting().length) {
    await new Promise(resume => setTimeout(resume));
    const next = nearest(waiting(), ({ host }) => (host.matches(":hover, :focus") ? 0 : Math.abs(host.getBoundingClientRect().top)));
    next.draw().catch(reportError);
    next.host.ariaBusy = null;
  }
}

class Chart {
  constructor(host, spec) {
    Object.assign(this, { host, spec, stops: [], resetAt: 0 });
    const place = ({ clientX, clientY }) => [clientX - this.corner()[0], clientY - this.corner()[1]];
    const under = event => this.x[0] + ((this.x[1] - this.x[0]) * place(event)[0]) / this.width;
    host.onpointermove = event => this.show(this.stopAt(...place(event)), ...place(event));
    host.onmouseleave = host.onblur = () => this.show();
    host.onclick = event => Date.now() - this.resetAt > 300 && this.stopAt(...place(event))?.open?.();
    host.onkeydown = event => event.ctrlKey || event.metaKey || event.altKey || this.press(event);
    // Plotly would keep a finger from scrolling the page. So only a sideways stroke zooms.
    host.addEventListener("touchstart", event => event.stopPropagation(), true);
    host.onpointerdown = event => host.onpointermove((this.pressed = event));
    host.onpointerup = event => {
      const isStroke = event.pointerType === "touch" && Math.abs(event.clientX - this.pressed.clientX) > 20;
      if (isStroke) zoom(this, [this.pressed, event].map(under).sort((a, b) => a - b));
    };
  }

  // The corner of the plotting area in the window, and pixels from there.
  corner(box = this.host.getBoundingClientRect()) { return [box.left + MARGIN.l, box.top + MARGIN.t]; }
  left(x) { return (this.width * (scaled(x, this.spec.x) - this.x[0])) / (this.x[1] - this.x[0]); }
  top(y) { return (this.height * (this.y[1] - scaled(y, this.spec.y))) / (this.y[1] - this.y[0]); }

  async draw() {
    const { host, spec: { x, y } } = this, { clientWidth: width, clientHeight: height } = host, isFirst = !host.layout;
    const title = { text: x.span ? "" : x.unit, font: { size: 11 } }, margin = { ...MARGIN, b: title.text ? 42 : 24 };
    [this.width, this.height] = [width - margin.l - margin.r, height - margin.t - margin.b];
    const { data, shapes, labels, yaxis } = this.figure(), written = [];
    if (x.span && this.x[0] < 0) {
      shapes.push({ x0: this.x[0], x1: 0, yref: "paper", y0: 0, y1: 1, layer: "below", fillcolor: colour("tint"), line: { width: 0 } });
      labels.push({ text: "warm-up", left: 22, top: 0 });
    }
    const overlap = (a, b) => Math.abs(a.left - b.left) < 3.3 * (a.text + b.text).length && Math.abs(a.top - b.top) < 13;
    for (const label of labels) if (!written.some(other => overlap(label, other))) written.push(label);
    await Plotly.react(host, data, {
      width, height, margin, shapes, showlegend: false, hovermode: false, paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: getComputedStyle(host).fontFamily, size: 11, color: colour("muted") },
      xaxis: { ...axisLayout(x, this.x, this.width, 50), showgrid: false, linecolor: colour("rule"), title },
      yaxis: { ...axisLayout(y, this.y, this.height, 28), ...yaxis },
      annotations: written.map(({ text, left, top }) => ({
        text: inert(text), showarrow: false, xref: "paper", yref: "paper", x: left / this.width, y: 1 - top / this.height,
        xanchor: left > this.width - 20 ? "right" : "center", yanchor: "bottom",
      })),
    }, CONFIG);
    if (!isFirst) return;
    host.on("plotly_relayout", changed => Object.keys(changed).length && zoom(this, host.layout.xaxis.range, yaxis.fixedrange ? null : host.layout.yaxis.range));
    host.on("plotly_doubleclick", () => { this.resetAt = Date.now(); zoom(); });
  }

  // A stop with no y stands for a whole column, and is never too far.
  stopAt(left, top, stops = this.stops, within = 30) {
    const across = ({ x, to = x }) => Math.max(this.left(x) - left, left - this.left(to), 0);
    return nearest(stops, stop => (stop.y == null ? across(stop) / this.width : across(stop) + Math.abs(this.top(stop.y) - top)), within);
  }

  // A row of the tip is text, or [text, colour].
  show(stop, left, top) {
    [this.current, tip.hidden] = [stop, !stop];
    this.host.classList.toggle("opens", Boolean(stop?.open));
    this.host.style.backgroundPositionX = stop && stop.y == null ? MARGIN.l + this.left(stop.x) + "px" : "";
    tip.replaceChildren(...(stop?.describe() ?? []).filter(Boolean).map(row => [row].flat()).map(([textContent, swatch]) =>
      Object.assign(document.createElement("div"), { textContent }, swatch && { className: "key", style: `--swatch: var(--${swatch})` })));
    const x = this.corner()[0] + left + 14, y = this.corner()[1] + top + 14;
    tip.style.left = Math.max(4, x + tip.offsetWidth < innerWidth ? x : x - 28 - tip.offsetWidth) + "px";
    tip.style.top = Math.min(y, innerHeight - tip.offsetHeight - 4) + "px";
  }

  press({ key }) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key], factor = { "+": 0.5, "=": 0.5, "-": 2 }[key];
    const place = this.stops.indexOf(this.current), next = step && this.stops.at((place < 0 ? Math.min(step, 0) : place + step) % this.stops.length);
    const middle = this.current ? scaled(this.current.x, this.spec.x) : (this.x[0] + this.x[1]) / 2;
    if (next) this.show(next, Math.max(this.left(next.x), 0), next.y == null ? 0 : this.top(next.y));
    if (factor) zoom(this, (this.zoomX ?? this.x).map(end => middle + (end - middle) * factor));
    if (key === "Enter") this.current?.open?.();
    if (key === "Escape") zoom();
  }
}
