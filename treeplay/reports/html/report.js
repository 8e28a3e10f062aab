// Draws each div.chart from the JSON inside it. Text enters the page as text nodes only.
//   kind    "lines" (the default), "dots" or "trees"
//   x, y    {unit, log, range, tight: need not reach 0, names: a label for each whole x, time: zooms with the others}
//   series  [{name, x, y, colour, dash, dots}], and for "dots" {labels, joined, guide: a line with no dots}
//   height  in pixels
//   marks   [{x, name}]: vertical rules
(() => {
  "use strict";
  const FONT = "11px " + getComputedStyle(document.body).fontFamily;
  const colour = name => getComputedStyle(document.body).getPropertyValue("--" + name).trim();
  const colourOf = (series, i) => series.colour ?? "c" + (i % 6);
  const least = values => values.reduce((a, b) => Math.min(a, b), Infinity);
  const most = values => values.reduce((a, b) => Math.max(a, b), -Infinity);

  function element(name, properties, ...children) {
    const made = Object.assign(document.createElement(name), properties);
    made.append(...children);
    return made;
  }

  function key(name, text) {
    const swatch = element("i");
    swatch.style.background = `var(--${name})`;
    return element("span", {}, swatch, text);
  }

  // Numbers

  const digits = (v, options) => v.toLocaleString("en-US", options);
  function exact(v, axis = {}) {
    if (v == null) return "unknown";
    if (axis.names) return axis.names[v];
    if (axis.unit === "share") return (100 * v).toFixed(1) + "%";
    const places = Math.abs(v) >= 100 && !axis.time ? 0 : 2;
    const unit = !axis.unit || axis.unit === "count" ? "" : " " + axis.unit;
    return digits(v, { maximumFractionDigits: places }) + unit;
  }

  function tick(v, axis) {
    if (v == null) return "";
    if (axis.names) return (axis.names[v] ?? "").slice(-12);
    if (axis.unit === "share") return +(100 * v).toFixed(2) + "%";
    if (axis.time) return digits(v + 0) + " s";
    return digits(v, { notation: Math.abs(v) >= 1e4 ? "compact" : "standard", maximumSignificantDigits: 5 });
  }

  function extent(values, axis, fromZero) {
    const known = values.filter(v => v != null && (!axis.log || v > 0));
    const low = least(known), high = most(known);
    if (axis.range) return axis.range;
    if (!known.length) return [axis.log ? 1 : 0, 10];
    if (axis.names) return [-0.4, axis.names.length - 0.6];
    if (axis.log) return [low / 1.3, high * 1.3];
    if (fromZero && !axis.tight) return [0, high * 1.08 || 1];
    const pad = Math.max((high - low) * 0.08, high * 0.05) || 0.01;  // a trifle must not fill the chart
    return [Math.max(low - pad, 0), high + pad];
  }

  function logTicks(u, index, low, high) {
    const decades = Math.log10(high / low), ticks = [];
    const steps = decades > 2.5 ? [1] : decades > 0.7 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 6, 8];
    for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power++)
      ticks.push(...steps.map(step => step * 10 ** power).filter(v => v >= low && v <= high));
    return ticks.length > 1 ? ticks : [low, high].map(v => +v.toPrecision(4));
  }

  function axisOptions(axis, isX) {
    return {
      font: FONT, stroke: () => colour("muted"), ticks: { show: false }, gap: 5,
      grid: { stroke: () => colour("rule"), width: 1, show: !isX },
      size: isX ? 24 : 46, space: isX ? 56 : 30,
      values: (u, ticks) => ticks.map(v => tick(v, axis)),
      ...(axis.log && { splits: logTicks, filter: (u, ticks) => ticks }),
      ...(axis.names && { incrs: [1, 2, 5, 10, 20, 50, 100, 500], space: 14 + 6 * most(axis.names.map(n => Math.min(n.length, 12))) }),
      ...(isX && axis.unit && !axis.time && { label: axis.unit, labelFont: FONT, labelSize: 16 }),
    };
  }

  // Hover and zoom

  const charts = [];
  const tip = element("div", { id: "tip", hidden: true });
  const reset = element("button", { id: "reset", hidden: true, onclick: resetZoom }, "Reset zoom");
  document.body.append(tip, reset);
  addEventListener("scroll", () => (tip.hidden = true));

  function showTip(event, lines) {
    tip.hidden = !lines;
    if (!lines) return;
    tip.replaceChildren(...lines.filter(Boolean).map(line => element("div", {}, line)));
    const x = event.clientX + 14, y = event.clientY + 14;
    tip.style.left = Math.max(4, x + tip.offsetWidth < innerWidth ? x : x - 28 - tip.offsetWidth) + "px";
    tip.style.top = Math.min(y, innerHeight - tip.offsetHeight - 4) + "px";
  }

  function setZoom(chart, x, y) {
    Object.assign(chart, { zoomX: x, zoomY: y });
    chart.onZoom?.();
    chart.plot.setData(chart.data);
  }

  function zoom(chart, x, y) {
    const together = chart.spec.x.time ? charts.filter(other => other.spec.x.time) : [chart];
    together.forEach(each => setZoom(each, x, y));
    reset.hidden = false;
  }

  function resetZoom() {
    charts.forEach(chart => setZoom(chart));
    reset.hidden = true;
  }

  function onSelect(chart, u) {
    const { left, top, width, height } = u.select;
    const span = (from, to, scale) => [u.posToVal(from, scale), u.posToVal(to, scale)];
    u.setSelect({ width: 0, height: 0 }, false);
    if (width > 4) zoom(chart, span(left, left + width, "x"), chart.zoomsY && height > 4 ? span(top + height, top, "y") : undefined);
  }

  // Runs `paint` in CSS pixels, with the origin at the corner of the plotting area.
  const painter = paint => u => {
    const { ctx, bbox } = u, ratio = uPlot.pxRatio;
    ctx.save();
    ctx.setTransform(ratio, 0, 0, ratio, bbox.left, bbox.top);
    Object.assign(ctx, { font: FONT, textAlign: "left", textBaseline: "middle", lineWidth: 1 });
    ctx.setLineDash([]);
    paint(u, ctx, bbox.width / ratio, bbox.height / ratio);
    ctx.restore();
  };

  function clip(ctx, width, height) {
    ctx.beginPath();
    ctx.rect(0, 0, width, height);
    ctx.clip();
  }

  function paintBackdrop({ x, y, marks = [] }, u, ctx, width, height) {
    const warmup = x.time ? Math.min(u.valToPos(0, "x"), width) : 0;
    ctx.fillStyle = colour("tint");
    if (warmup > 0) ctx.fillRect(0, 0, warmup, height);
    ctx.fillStyle = colour("muted");
    if (warmup > 0) ctx.fillText("warm-up", 3, -8);
    if (y && y.unit !== "share") {
      const fits = ctx.measureText(y.unit).width < 40;
      ctx.textAlign = fits ? "right" : "left";
      ctx.fillText(y.unit, fits ? -5 : -44, -12);
    }
    ctx.fillStyle = colour("warn");
    for (const mark of marks) {
      const at = u.valToPos(mark.x, "x");
      if (at < 0 || at > width) continue;
      for (let top = 0; top < height; top += 6) ctx.fillRect(at, top, 1, 3);
      ctx.textAlign = at > width - 40 ? "right" : "center";
      ctx.fillText(mark.name, at, -8);
    }
  }

  // Kinds of chart. Each gives its data, its keys, `paint` and `hover`.

  function lines({ series, x, y }) {
    const data = uPlot.join(series.map(s => [s.x, s.y.map(v => (y.log && v <= 0 ? null : v))]));
    const nearest = (xs, at) => xs.reduce((best, v, i) => (Math.abs(v - at) < Math.abs(xs[best] - at) ? i : best), 0);
    // Where steps lie closer than the eye can follow, they fade and a line of their means is drawn.
    const stepsPerMean = (u, s) => x.time ? Math.ceil(4 * s.x.filter(v => v >= u.scales.x.min && v <= u.scales.x.max).length * uPlot.pxRatio / u.bbox.width) : 1;
    const mean = values => values.reduce((a, b) => a + b) / values.length;
    function paintMeans(u, ctx, s, steps) {
      const start = s.x.findIndex(v => v > 0) % steps;  // so that no mean mixes warm-up and window
      ctx.beginPath();
      for (let i = start - steps, isGap = true; i < s.x.length; i += steps) {
        const part = values => values.slice(Math.max(i, 0), Math.max(i + steps, 0));
        const ys = part(s.y).filter(v => v != null && (!y.log || v > 0));
        if (ys.length) ctx[isGap ? "moveTo" : "lineTo"](u.valToPos(mean(part(s.x)), "x"), mean(ys.map(v => u.valToPos(v, "y"))));
        isGap = !ys.length;
      }
      ctx.stroke();
    }
    return {
      data,
      paint(u, ctx, width, height) {
        clip(ctx, width, height);
        series.forEach((s, i) => {
          Object.assign(ctx, { strokeStyle: colour(colourOf(s, i)), lineWidth: 1.5, lineJoin: "round" });
          ctx.setLineDash(s.dash ? [4, 3] : []);
          if (stepsPerMean(u, s) > 2) paintMeans(u, ctx, s, stepsPerMean(u, s));
        });
      },
      wholeX: extent(data[0], x),
      rangeY: ([from, to]) => extent(series.flatMap(s => s.y.filter((v, i) => (s.x[i + 1] ?? s.x[i]) > from && (s.x[i - 1] ?? s.x[i]) < to)), y, true),
      keys: series.map((s, i) => key(colourOf(s, i), s.name)),
      series: series.map((s, i) => ({
        stroke: u => colour(colourOf(s, i)) + (stepsPerMean(u, s) > 2 ? "30" : ""), width: 1.5,
        dash: s.dash ? [4 * uPlot.pxRatio, 3 * uPlot.pxRatio] : [],
        points: {
          show: true, size: s.dots ? 6 : 3, width: 0, fill: () => colour(colourOf(s, i)),
          // A value between two gaps has no line, and would not be seen without its point.
          filter: () => s.dots ? null : s.x.filter((v, j) => s.y[j] != null && s.y[j - 1] == null && s.y[j + 1] == null).map(v => data[0].indexOf(v)),
        },
      })),
      hover(u, left) {
        const xs = x.time ? series[0].x : data[0], at = xs[nearest(xs, u.posToVal(left, "x"))];
        const valueOf = s => s.y[x.time ? nearest(s.x, at) : s.x.indexOf(at)];
        return [exact(at, x), ...series.map((s, i) => key(colourOf(s, i), `${s.name}: ${exact(valueOf(s), y)}`))];
      },
    };
  }

  function dots({ series, x, y }) {
    const all = series.flatMap(s => s.x.map((v, i) => ({ s, i, x: v, y: s.y[i] }))).filter(dot => dot.x != null && dot.y != null);
    const place = (u, dot) => [u.valToPos(dot.x, "x"), u.valToPos(dot.y, "y")];
    return {
      zoomsY: true,
      wholeX: extent(all.map(dot => dot.x), x),
      rangeY: () => extent(all.map(dot => dot.y), y, true),
      keys: series.map((s, i) => key(colourOf(s, i), s.name)),
      paint(u, ctx, width, height) {
        const labelled = [];
        clip(ctx, width + 14, height);
        series.forEach((s, i) => {
          const places = all.filter(dot => dot.s === s).map(dot => place(u, dot));
          ctx.fillStyle = ctx.strokeStyle = colour(colourOf(s, i));
          const isCloud = !s.labels && !s.joined;
          ctx.globalAlpha = !isCloud ? 1 : all.length > 2000 ? 0.35 : 0.55;
          ctx.lineWidth = 1.5;
          ctx.beginPath();
          if (s.joined) places.forEach(at => ctx.lineTo(...at));
          ctx.stroke();
          if (s.guide) return;
          places.forEach(([left, top], j) => {
            ctx.beginPath();
            ctx.arc(left, top, isCloud ? 2 : 3.5, 0, 7);
            ctx.fill();
            if (!s.labels || labelled.some(([a, b]) => Math.abs(a - left) < 50 && Math.abs(b - top) < 12)) return;
            labelled.push([left, top]);
            ctx.textAlign = left > width - 50 ? "right" : "left";
            ctx.fillText(s.labels[j], left + 4, top - 10);
          });
        });
      },
      hover(u, left, top) {
        const distances = all.map(dot => place(u, dot)).map(([a, b]) => Math.hypot(a - left, b - top));
        const nearest = least(distances), dot = all[distances.indexOf(nearest)];
        return nearest < 30 && [[dot.s.name, dot.s.labels?.[dot.i]].filter(Boolean).join(": "), exact(dot.x, x), exact(dot.y, y)];
      },
    };
  }

  // Gives each agent a row of its tree. A subagent takes the first row that is free.
  function layOut(tree) {
    const freeFrom = [Infinity];
    for (const agent of Object.values(tree.agents)) {
      agent.bars = agent.bars.map(([request, sentMs, ttftMs, ms, prompt, cached, output, measured, outcome, cause]) => ({
        request, ttftMs, ms, prompt, cached, output, measured, outcome, cause, agent,
        from: sentMs / 1000, first: (sentMs + (ttftMs ?? ms)) / 1000, to: (sentMs + ms) / 1000,
        waitMs: measured && outcome !== "failed" ? ttftMs ?? ms : 0,
      }));
      Object.assign(agent, { from: agent.bars[0].from, to: most(agent.bars.map(bar => bar.to)) });
    }
    const agents = Object.values(tree.agents).sort((a, b) => a.from - b.from), bars = agents.flatMap(a => a.bars);
    for (const agent of agents) {
      const free = freeFrom.findIndex(at => at < agent.from);
      agent.row = agent === tree.agents[0] ? 0 : free < 0 ? freeFrom.length : free;
      if (agent.row) freeFrom[agent.row] = agent.to;
    }
    return Object.assign(tree, {
      bars, rows: freeFrom.length, from: agents[0].from, to: most(agents.map(a => a.to)),
      waitMs: most(bars.map(bar => bar.waitMs)), failures: bars.filter(bar => bar.outcome === "failed").length,
    });
  }

  function trees(spec) {
    const ROWS = 48, ROW_PX = 9, GAP_ROWS = 1, all = spec.trees.map(layOut);
    const orders = {
      "Failed and slowest first": (a, b) => b.failures - a.failures || b.waitMs - a.waitMs,
      "Widest fan-out first": (a, b) => b.rows - a.rows,
      "In order of start": (a, b) => a.from - b.from,
    };
    const rowsOf = list => list.reduce((sum, tree) => sum + tree.rows + GAP_ROWS, 0);
    const rowCount = Math.max(Math.min(ROWS, rowsOf(all)), 6);
    let pageNumber = 0, shown = [];
    const turnTo = number => { pageNumber = number; choose(); chart.plot.redraw(); };
    const order = element("select", { ariaLabel: "Order", onchange: () => turnTo(0) }, ...Object.keys(orders).map(name => element("option", {}, name)));
    const search = element("input", { type: "search", placeholder: "Trace id", oninput: () => turnTo(0) });
    const back = element("button", { onclick: () => turnTo(pageNumber - 1) }, "Previous");
    const next = element("button", { onclick: () => turnTo(pageNumber + 1) }, "Next");
    const count = element("span");

    function choose() {
      const [from, to] = chart.zoomX ?? [-Infinity, Infinity], pages = [[]];
      const wanted = all.filter(t => t.to >= from && t.from <= to && t.trace.includes(search.value));
      for (const tree of wanted.sort(orders[order.value])) {
        if (pages.at(-1).length && rowsOf([...pages.at(-1), tree]) > ROWS) pages.push([]);
        pages.at(-1).push(tree);
      }
      pageNumber = chart.clicked ? pages.findIndex(page => page.includes(chart.clicked)) : pageNumber;
      [shown, chart.clicked] = [pages[pageNumber], null];
      [back.disabled, next.disabled] = [pageNumber === 0, pageNumber === pages.length - 1];
      count.textContent = `page ${pageNumber + 1} of ${pages.length}, ${digits(wanted.length)} trees`;
      const rowPx = ROW_PX * Math.min(1, rowCount / rowsOf(shown));
      shown.forEach((tree, i) => Object.assign(tree, { rowPx, top: rowsOf(shown.slice(0, i)) * rowPx }));
    }

    const middle = (tree, agent) => tree.top + (agent.row + 0.5 + GAP_ROWS / 2) * tree.rowPx;
    const treeAt = top => shown.findLast(tree => tree.top <= top);
    const isSlow = bar => spec.slow_ms != null && bar.waitMs > spec.slow_ms;
    const chart = {
      height: rowCount * ROW_PX + 46,
      wholeX: spec.x.range,
      rangeY: () => [0, 1],
      keys: [key("c1", "queue and prefill"), key("c0", "decode"), key("muted", "cancelled"), key("bad", "failed"), element("span", {}, "— waiting"), element("span", {}, "○ TTFT above p99")],
      controls: element("div", { className: "controls" }, order, search, back, next, count),
      onZoom() { pageNumber = 0; choose(); },
      click(top) {
        const tree = (chart.clicked = treeAt(top)), pad = tree && (tree.to - tree.from) * 0.03 + 0.001;
        if (tree) zoom(chart, [tree.from - pad, tree.to + pad]);
      },
      paint(u, ctx, width, height) {
        const ink = Object.fromEntries(["c0", "c1", "bad", "muted", "rule", "ink"].map(name => [name, colour(name)]));
        const x = s => u.valToPos(s, "x");
        const box = (name, ...rectangle) => { ctx.fillStyle = ink[name]; ctx.fillRect(...rectangle); };
        ctx.textAlign = "right";
        for (const tree of shown) {
          box("rule", -44, tree.top, width + 44, 1);
          ctx.fillStyle = ink.muted;
          ctx.fillText("#" + tree.play, -5, tree.top + ROW_PX + 1, 40);
        }
        clip(ctx, width, height);
        for (const tree of shown) {
          ctx.globalAlpha = 0.5;
          for (const agent of Object.values(tree.agents)) {
            const y = middle(tree, agent), parent = tree.agents[agent.parent];
            box("muted", x(agent.from), y - 0.5, x(agent.to) - x(agent.from), 1);
            if (parent) box("muted", x(agent.from) - 1, y, 1, middle(tree, parent) - y);
          }
          ctx.globalAlpha = 1;
          const thick = tree.rowPx * 0.7;
          const span = (name, bar, from, to, leastPx) => box(name, x(from), middle(tree, bar.agent) - thick / 2, Math.max(x(to) - x(from), leastPx), thick);
          for (const bar of tree.bars) span(bar.outcome === "cancelled" ? "muted" : "c0", bar, bar.first, bar.to, 0.8);
          for (const bar of tree.bars) span("c1", bar, bar.from, bar.first, 0);
          for (const bar of tree.bars) if (bar.outcome === "failed") span("bad", bar, bar.from, bar.to, 3);
          ctx.strokeStyle = ink.ink;
          for (const bar of tree.bars.filter(isSlow)) {
            ctx.beginPath();
            ctx.arc(x(bar.from), middle(tree, bar.agent), 5.5, 0, 7);
            ctx.stroke();
          }
        }
      },
      hover(u, left, top) {
        const tree = treeAt(top);
        if (!tree) return null;
        const away = bar => Math.max(u.valToPos(bar.from, "x") - left, left - u.valToPos(bar.to, "x"), 0) + Math.abs(middle(tree, bar.agent) - top);
        const bar = tree.bars.reduce((a, b) => (away(b) < away(a) ? b : a)), title = `#${tree.play} ${tree.trace}`;
        if (away(bar) > 12) return [title, `${digits(tree.bars.length)} requests, from ${exact(tree.from, spec.x)} to ${exact(tree.to, spec.x)}`];
        return [
          title,
          `${bar.agent.row ? "subagent " + bar.agent.name : "root"}, request ${bar.request}${bar.measured ? "" : " (warm-up)"}`,
          bar.outcome !== "ok" && [bar.outcome, bar.cause].filter(Boolean).join(": "),
          `sent at ${exact(bar.from, spec.x)}, took ${exact(bar.ms, { unit: "ms" })}`,
          `TTFT ${exact(bar.ttftMs, { unit: "ms" })}`,
          `tokens: ${exact(bar.prompt)} in, ${exact(bar.cached)} cached, ${exact(bar.output)} out`,
        ];
      },
    };
    choose();
    return chart;
  }

  function draw(host) {
    const spec = JSON.parse(host.firstChild.textContent);
    const chart = Object.assign({ lines, dots, trees }[spec.kind ?? "lines"](spec), { spec });
    const rangeX = () => chart.zoomX ?? chart.wholeX;
    const size = () => ({ width: host.clientWidth, height: chart.height ?? spec.height ?? (spec.x.time ? 170 : 250) });
    chart.data ??= [chart.wholeX, [1, 1]];
    host.append(chart.controls ?? "", element("div", { className: "keys" }, ...chart.keys));
    const u = (chart.plot = new uPlot({
      ...size(),
      padding: [22, 14, 0, spec.y ? 0 : 46],
      legend: { show: false },
      series: [{}, ...(chart.series ?? [{ paths: () => null, points: { show: false } }])],
      scales: {
        x: { time: false, distr: spec.x.log ? 3 : 1, range: rangeX },
        y: { distr: spec.y?.log ? 3 : 1, range: () => chart.zoomY ?? chart.rangeY(rangeX()) },
      },
      axes: [axisOptions(spec.x, true), spec.y ? axisOptions(spec.y) : { show: false }],
      cursor: { y: false, points: { show: false }, drag: { setScale: false, y: !!chart.zoomsY }, bind: { dblclick: () => resetZoom } },
      hooks: {
        setSelect: [u => onSelect(chart, u)],
        drawClear: [painter((...canvas) => paintBackdrop(spec, ...canvas))],
        draw: [painter(chart.paint)],
      },
    }, chart.data, host));
    let pressedAt;
    u.over.onmousemove = event => showTip(event, chart.hover(u, event.offsetX, event.offsetY));
    u.over.onmouseleave = () => (tip.hidden = true);
    u.over.onmousedown = event => (pressedAt = event.clientX);
    u.over.onmouseup = event => Math.abs(event.clientX - pressedAt) < 3 && chart.click?.(event.offsetY);
    new ResizeObserver(() => u.width !== host.clientWidth && requestAnimationFrame(() => u.setSize(size()))).observe(host);
    charts.push(chart);
  }

  document.querySelectorAll(".chart").forEach(draw);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => charts.forEach(chart => chart.plot.redraw());
  document.querySelector("#filter")?.addEventListener("input", ({ target }) => {
    const plain = text => text.toLowerCase().replaceAll("-", "_").replace(/^_+/, "");
    for (const row of document.querySelectorAll(".filtered tbody tr")) row.hidden = !plain(row.textContent).includes(plain(target.value));
  });
})();
