// This script draws a chart of lines or dots. `chart` in charts.py defines its `spec`.
const MAX_NAME_LENGTH = 18;
const mean = values => values.reduce((a, b) => a + b) / values.length;

// Return the names of a categorical axis, shortened in ways that keep what tells them apart.
function shortNames(names) {
  // A hash is known by its start. Digits alone are more likely a time, whose end matters.
  const cutHash = hex => (/[a-f]/.test(hex) ? hex.slice(0, 8) + "…" : hex);
  const wordLists = names.map(
    name => name.replace(/[0-9a-f]{12,}/g, cutHash).split(/(?<=[-_/:=@ ])/),
  );
  // Next go the words that all the names start with, and then those that they all end with.
  const isTooLong = () => wordLists.some(words => words.join("").length > MAX_NAME_LENGTH);
  const cutMark = end => {
    const isShared = words => words.length > 1 && words.at(end) === wordLists[0].at(end);
    let mark = "";
    while (names.length > 1 && isTooLong() && wordLists.every(isShared)) {
      wordLists.forEach(words => words.splice(end, 1));
      mark = "…";
    }
    return mark;
  };
  const [before, after] = [0, -1].map(cutMark);
  const texts = wordLists.map(words => words.join(""));
  const cutMiddle = (text, i) => {
    if (text.length <= MAX_NAME_LENGTH) return text;
    // The last word may be a short hash, so it stays whole if it can.
    const tail = text.slice(-Math.min(Math.max(wordLists[i].at(-1).length, 9), 12));
    return `${text.slice(0, MAX_NAME_LENGTH - tail.length - 1)}…${tail}`;
  };
  const areDistinct = labels => new Set(labels).size === new Set(names).size;
  const shortest = [texts.map(cutMiddle), texts].find(areDistinct);
  return shortest?.map(text => (before + text + after).replace("……", "…")) ?? names;
}

// Return the range of a categorical axis. It leaves room for the first and the last label, since
// Plotly hides a label that would cross the chart's edge.
function namedRange(labels, pixels) {
  const room = (label, margin) =>
    Math.min(Math.max((CHARACTER_PX * label.length) / 2 - margin, 0), pixels / 3);
  const [left, right] = [room(labels[0], MARGIN.l), room(labels.at(-1), MARGIN.r)];
  const last = labels.length - 1;
  const perPixel = (last + 0.8) / (pixels - left - right);
  return [-Math.max(0.4, left * perPixel), last + Math.max(0.4, right * perPixel)];
}

// Return the range that an axis needs to show these values.
function axisRange(values, axis, startsAtZero) {
  const known = values.filter(value => value != null).map(value => scaled(value, axis));
  if (!known.length) return [0, 1];
  const low = minOf(known);
  const high = maxOf(known);
  if (axis.unit === "change") {
    const pad = Math.max(0.3 * (high - low), 0.01) / 2;
    return [low - pad, high + pad];
  }
  if (axis.log) return [low - 0.12, high + 0.12];
  // The padding has a minimum, so that a tiny variation does not fill the whole chart.
  const pad = Math.max((high - low) * 0.08, high * 0.05) || 0.01;
  return [startsAtZero ? 0 : Math.max(low - pad, 0), high + pad];
}

// Average every `count` points into one. No group mixes the warm-up with the measurement window.
function downsample(points, count, axis) {
  const windowStart = points.findIndex(point => point.x > 0);
  const groups = Map.groupBy(points, (_, i) => Math.floor((i - windowStart) / count));
  return [...groups.values()].map(group => {
    const x = mean(group.map(point => point.x));
    const ys = group.filter(point => point.y != null).map(point => scaled(point.y, axis));
    if (!ys.length) return { x, y: null };
    return { x, y: axis.log ? 10 ** mean(ys) : mean(ys) };
  });
}

// Return a line's points. Each can serve as a target, as chart.js describes.
function pointsOf(line, xAxis, yAxis) {
  const points = line.y.map((value, i) => ({
    x: line.x[i],
    y: yAxis.log && value <= 0 ? null : value,
    value,
    label: line.labels?.[i],
    describe: () => [
      (line.tips ?? line.labels)?.[i],
      [line.name, line.colour],
      formatValue(line.x[i], xAxis),
      formatValue(value, yAxis),
    ],
    open: line.links?.[i] ? () => location.assign(line.links[i]) : undefined,
  }));
  return points.filter(point => point.x != null);
}

// Return a target for each x, whose tooltip gives the value of each line that has a point there.
function columnsOf({ lines, x: xAxis, y: yAxis }) {
  // On a time axis, the client and the server are sampled at different moments.
  const tolerance = xAxis.span ? Infinity : 0;
  const describeLine = (line, x) => {
    const point = nearest(line.points, other => Math.abs(other.x - x), tolerance);
    return point && [`${line.name}: ${formatValue(point.value, yAxis)}`, line.colour];
  };
  const xs = new Set(xAxis.span ? lines[0].x : lines.flatMap(line => line.x));
  return [...xs].map(x => ({
    x,
    describe: () => [formatValue(x, xAxis), ...lines.map(line => describeLine(line, x))],
  }));
}

class LineChart extends Chart {
  constructor(host, spec) {
    super(host, spec);
    for (const line of spec.lines) line.points = pointsOf(line, spec.x, spec.y);
    this.names = spec.x.names && shortNames(spec.x.names);
    // In a scatter chart the pointer selects single dots, and otherwise whole columns.
    const dotted = spec.lines.filter(line => line.links || line.mode === "markers");
    this.isScatter = dotted.length > 0;
    const dots = dotted.flatMap(line => line.points).filter(dot => dot.y != null);
    this.allTargets = (this.isScatter ? dots : columnsOf(spec)).sort((a, b) => a.x - b.x);
  }

  // Return the Plotly traces that draw these points of a line.
  plotlyTraces(line, points, opacity = 1) {
    const color = colour(line.colour);
    const isCloud = line.mode === "markers" && !line.links;
    // An open shape is drawn larger, so that it shows around a dot in the same place.
    const { symbol } = line;
    const isOpen = symbol.endsWith("-open");
    const trace = (drawn, mode, size) => ({
      x: drawn.map(point => point.x),
      y: drawn.map(point => point.y),
      mode,
      opacity,
      cliponaxis: isCloud,
      line: { color, width: 1.5, dash: line.dashed ? "4px,3px" : "solid" },
      marker: { color, size, symbol, opacity: isCloud ? 0.45 : 1, line: { width: isOpen ? 1.5 : 0 } },
    });
    const traces = [trace(points, line.mode, isCloud ? 4 : isOpen ? 12 : 7)];
    // A value between two gaps gets no line segment, so it needs a dot to be seen.
    const isolated = points.filter(
      (point, i) => point.y != null && points[i - 1]?.y == null && points[i + 1]?.y == null,
    );
    if (isolated.length && opacity === 1) traces.push(trace(isolated, "markers", 3));
    return traces;
  }

  isInView(fromX, toX = fromX) {
    return this.left(toX) >= 0 && this.left(fromX) <= this.width;
  }

  // Return a line's points in view, and those just outside that its segments lead to.
  visiblePoints({ mode, points }) {
    if (mode === "markers") return points.filter(point => this.isInView(point.x));
    return points.filter((point, i) =>
      this.isInView((points[i - 1] ?? point).x, (points[i + 1] ?? point).x));
  }

  // Return the ticks of a categorical axis. Where not all names fit, those under a rule come
  // first, then the last and the first, and then the others that have a value.
  namedTicks() {
    const { lines, rules } = this.spec;
    const inView = [...this.names.keys()].filter(x => this.isInView(x));
    const dots = lines.flatMap(line => line.points).filter(point => point.y != null);
    const withValue = inView.filter(x => dots.some(dot => dot.x === x));
    const labels = [...rules.map(([x]) => x), inView.at(-1), inView[0], ...withValue]
      .filter(x => inView.includes(x))
      .map(x => ({ x, text: this.names[x], left: this.left(x), top: 0 }));
    const ticks = withoutOverlaps(labels).sort((a, b) => a.x - b.x);
    return {
      tickvals: ticks.map(tick => tick.x),
      ticktext: ticks.map(tick => escapeForPlotly(tick.text)),
      ticks: "outside", ticklen: 4, tickcolor: colour("muted"), ticklabelstandoff: 1,
    };
  }

  fullRange() {
    const { lines, x } = this.spec;
    if (this.names) return namedRange(this.names, this.width);
    return x.span ?? axisRange(lines.flatMap(line => line.x), x);
  }

  figure() {
    const { lines, rules, x, y } = this.spec;
    this.x = this.zoomX ?? this.fullRange();
    const visible = lines.map(line => this.visiblePoints(line));
    this.y = this.zoomY ?? axisRange(visible.flat().map(point => point.y), y, !y.tight);
    const fitsVertically = target =>
      target.y == null || Math.abs(this.top(target.y) / this.height - 0.5) <= 0.5;
    this.targets = this.allTargets.filter(
      target => this.isInView(target.x) && fitsVertically(target),
    );

    const data = lines.flatMap((line, i) => {
      // Points that are too dense to follow are faded, behind a line with one mean per 4 pixels.
      const pointsPerMean = x.span ? Math.ceil((4 * visible[i].length) / this.width) : 1;
      if (pointsPerMean <= 2) return this.plotlyTraces(line, visible[i]);
      const means = downsample(visible[i], pointsPerMean, y);
      return [...this.plotlyTraces(line, visible[i], 0.2), ...this.plotlyTraces(line, means)];
    });
    const shapes = [];
    const labels = [];
    for (const [ruleX, text, colourName] of rules) {
      const line = { color: colour(colourName), width: 1.5, dash: "2px,3px" };
      shapes.push({ type: "line", x0: ruleX, x1: ruleX, yref: "paper", y0: 0, y1: 1, line });
      if (this.isInView(ruleX)) labels.push({ text, left: this.left(ruleX), top: 0 });
    }
    for (const dot of this.targets.filter(target => target.label)) {
      labels.push({ text: dot.label, left: this.left(dot.x), top: this.top(dot.y) - 3 });
    }
    const xaxis = this.names && this.namedTicks();
    return { data, shapes, labels, xaxis, yaxis: { fixedrange: !this.isScatter } };
  }
}
