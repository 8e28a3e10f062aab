// A chart of lines or dots. charts.py defines its `spec`.
const mean = values => values.reduce((a, b) => a + b) / values.length;

function extent(values, axis, fromZero) {
  const known = values.filter(value => value != null).map(value => scaled(value, axis)), low = least(known), high = most(known);
  if (axis.names) return [-0.4, axis.names.length - 0.6];
  if (!known.length) return [0, 1];
  if (axis.unit === "change") return [low, high].map((end, side) => end + (side - 0.5) * Math.max(0.3 * (high - low), 0.01));
  const pad = axis.log ? 0.12 : Math.max((high - low) * 0.08, high * 0.05) || 0.01;  // a trifle must not fill the chart
  return [axis.log ? low - pad : fromZero ? 0 : Math.max(low - pad, 0), high + pad];
}

// One point for every `count`. None mixes warm-up and window.
function means(points, count, axis) {
  const start = points.findIndex(point => point.x > 0);
  return [...Map.groupBy(points, (_, i) => Math.floor((i - start) / count)).values()].map(group => {
    const ys = group.filter(point => point.y != null).map(point => scaled(point.y, axis));
    return { x: mean(group.map(point => point.x)), y: !ys.length ? null : axis.log ? 10 ** mean(ys) : mean(ys) };
  });
}

class LineChart extends Chart {
  constructor(host, spec) {
    super(host, spec);
    const { lines, x, y } = spec, dotted = lines.filter(line => line.links || line.mode === "markers");
    for (const line of lines) line.points = line.y.map((value, i) => ({
      x: line.x[i], y: y.log && value <= 0 ? null : value, value, label: line.labels?.[i],
      describe: () => [(line.tips ?? line.labels)?.[i], [line.name, line.colour], exact(line.x[i], x), exact(value, y)],
      open: line.links?.[i] && (() => location.assign(line.links[i])),
    })).filter(point => point.x != null);
    const valueAt = (line, at) => nearest(line.points, point => Math.abs(point.x - at), x.span ? Infinity : 0)?.value;
    const describe = at => [exact(at, x), ...lines.map(line => [`${line.name}: ${exact(valueAt(line, at), y)}`, line.colour])];
    const columns = () => [...new Set(x.span ? lines[0].x : lines.flatMap(line => line.x))].map(at => ({ x: at, describe: () => describe(at) }));
    this.isScatter = dotted.length > 0;
    this.allStops = (this.isScatter ? dotted.flatMap(line => line.points).filter(dot => dot.y != null) : columns()).sort((a, b) => a.x - b.x);
  }

  traces(line, points, opacity = 1) {
    const color = colour(line.colour), isCloud = line.mode === "markers" && !line.links;
    const trace = (some, mode, size) => ({
      x: some.map(point => point.x), y: some.map(point => point.y), mode, opacity, cliponaxis: isCloud,
      line: { color, width: 1.5, dash: line.dashed ? "4px,3px" : "solid" }, marker: { color, size, opacity: isCloud ? 0.45 : 1 },
    });
    // A value between two gaps has no line, and would not be seen without a dot.
    const alone = points.filter((point, i) => point.y != null && points[i - 1]?.y == null && points[i + 1]?.y == null);
    return [trace(points, line.mode, isCloud ? 4 : 7), ...(alone.length && opacity === 1 ? [trace(alone, "markers", 3)] : [])];
  }

  figure() {
    const { lines, rules, x, y } = this.spec;
    this.x = this.zoomX ?? x.span ?? extent(lines.flatMap(line => line.x), x);
    const spans = (from, to = from) => this.left(to) >= 0 && this.left(from) <= this.width;
    const shown = lines.map(({ mode, points }) => points.filter((point, i) =>
      mode === "markers" ? spans(point.x) : spans((points[i - 1] ?? point).x, (points[i + 1] ?? point).x)));
    this.y = this.zoomY ?? extent(shown.flat().map(point => point.y), y, !y.tight);
    this.stops = this.allStops.filter(stop => spans(stop.x) && (stop.y == null || Math.abs(this.top(stop.y) / this.height - 0.5) <= 0.5));
    const data = lines.flatMap((line, i) => {
      // Where steps lie closer than the eye can follow, they fade behind a line of their means.
      const count = x.span ? Math.ceil((4 * shown[i].length) / this.width) : 1;
      return count > 2 ? [...this.traces(line, shown[i], 0.2), ...this.traces(line, means(shown[i], count, y))] : this.traces(line, shown[i]);
    });
    const shapes = rules.map(([at, , name]) => ({ type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line: { color: colour(name), width: 1.5, dash: "2px,3px" } }));
    const labels = rules.filter(([at]) => spans(at)).map(([at, text]) => ({ text, left: this.left(at), top: 0 }));
    for (const dot of this.stops) if (dot.label) labels.push({ text: dot.label, left: this.left(dot.x), top: this.top(dot.y) - 3 });
    return { data, shapes, labels, yaxis: { fixedrange: !this.isScatter } };
  }
}
