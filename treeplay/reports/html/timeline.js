// This script draws the timeline of session trees, one page of them at a time. `_timeline` in
// per_request.py defines its `spec`. The x axis is in seconds, and the y axis counts rows.
const ROWS_PER_PAGE = 48;
const ROW_PX = 9;
const SECONDS = { unit: "s", span: true };
const MS = { unit: "ms" };
const ORDERS = {
  "Failed, then longest TTFT": (a, b) => b.failures - a.failures || b.waitMs - a.waitMs,
  "Longest end to end": (a, b) => b.e2eMs - a.e2eMs,
  "Most parallel subagents": (a, b) => b.rows - a.rows,
  "Earliest first": (a, b) => a.x - b.x,
};

// Each tree takes one more row than it fills, for the gap before the next.
const rowsOf = trees => trees.reduce((sum, tree) => sum + tree.rows + 1, 0);
const spanOf = bars => ({ bars, x: bars[0].x, to: maxOf(bars.map(bar => bar.to)) });

// Return the bar of one request, from the fields that `_bar` in per_request.py lists.
function barOf(title, fields) {
  const [
    , agent, agentName, parent, request, sentMs, ttftMs, durationMs,
    promptTokens, cachedTokens, outputTokens, isMeasured, outcome, cause,
  ] = fields;
  const waitMs = ttftMs ?? durationMs;
  const describe = () => {
    const sender = agent ? `subagent ${agentName}` : "root";
    const [prompt, cached, output] = [promptTokens, cachedTokens, outputTokens].map(
      tokens => formatValue(tokens),
    );
    return [
      title,
      `${sender}, request ${request}${isMeasured ? "" : " (unmeasured)"}`,
      outcome === "ok" ? null : [outcome, cause].filter(Boolean).join(": "),
      `sent at ${formatValue(sentMs / 1000, SECONDS)}, took ${formatValue(durationMs, MS)}`,
      `TTFT ${formatValue(ttftMs, MS)}`,
      `tokens: ${prompt} in, ${cached} cached, ${output} out`,
    ];
  };
  return {
    x: sentMs / 1000,
    firstToken: (sentMs + waitMs) / 1000,
    to: (sentMs + durationMs) / 1000,
    waitMs: isMeasured && outcome !== "failed" ? waitMs : 0,
    e2eMs: isMeasured && outcome === "ok" ? durationMs : 0,
    agent, parent, request, isMeasured, outcome, describe,
  };
}

// Lay out one session tree. The root agent has row 0, and each subagent takes the first free row.
function treeOf(name, trace, records) {
  const title = `${name} ${trace}`;
  const bars = records.map(record => barOf(title, record));
  const agents = new Map();
  const busyUntil = [Infinity];  // by row
  for (const [number, agentBars] of Map.groupBy(bars, bar => bar.agent)) {
    const agent = { ...spanOf(agentBars), row: 0, parent: agents.get(agentBars[0].parent) };
    if (number) {
      const freeRow = busyUntil.findIndex(until => until < agent.x);
      agent.row = freeRow < 0 ? busyUntil.length : freeRow;
      busyUntil[agent.row] = agent.to;
    }
    agents.set(number, agent);
  }
  const { x, to } = spanOf(bars);
  const describe = () => {
    const period = `from ${formatValue(x, SECONDS)} to ${formatValue(to, SECONDS)}`;
    return [title, `${formatValue(bars.length)} requests, ${period}`];
  };
  return {
    name, trace, bars, x, to, describe,
    agents: [...agents.values()],
    rows: busyUntil.length,
    failures: bars.filter(bar => bar.outcome === "failed").length,
    waitMs: maxOf(bars.map(bar => bar.waitMs)),
    e2eMs: maxOf(bars.map(bar => bar.e2eMs)),
  };
}

class Timeline extends Chart {
  page = 0;
  shownTrees = [];

  constructor(host, spec) {
    super(host, spec);
    const recordsByPlay = Map.groupBy(spec.bars, ([play]) => play);
    this.trees = [...recordsByPlay].map(
      ([play, records]) => treeOf(`#${play}`, spec.traces[play], records),
    );
    for (const tree of this.trees) {
      tree.open = () => this.zoomTo(tree);
      for (const bar of tree.bars) bar.open = () => this.zoomTo(tree, bar);
    }
    this.rowCount = Math.max(Math.min(ROWS_PER_PAGE, rowsOf(this.trees)), 6);
    host.style.height = this.rowCount * ROW_PX + 42 + "px";

    const controls = document.querySelector(".controls").children;
    [this.order, this.search, this.previousButton, this.nextButton, this.pageLabel] = controls;
    this.order.append(...Object.keys(ORDERS).map(name => new Option(name)));
    this.order.onchange = this.search.oninput = () => this.turnTo(0);
    this.previousButton.onclick = () => this.turnTo(this.page - 1);
    this.nextButton.onclick = () => this.turnTo(this.page + 1);
    // These buttons are in the tables of the slowest requests.
    for (const button of document.querySelectorAll(".find")) {
      button.onclick = () => this.find(button.textContent, Number(button.dataset.request));
    }
  }

  // Show one tree alone, with one of its measured requests marked and described.
  find(treeName, request) {
    const tree = this.trees.find(({ name }) => name === treeName);
    this.barToDescribe = tree.bars.find(bar => bar.isMeasured && bar.request === request);
    this.search.value = treeName;
    this.zoomTo(tree, this.barToDescribe);
    this.host.focus({ preventScroll: true });
    // The tree is at the top of the chart, which may be taller than the window.
    this.host.parentElement.scrollIntoView();
  }

  clearChoice() {
    this.search.value = "";
    this.chosenBar = null;
  }

  async draw() {
    const bar = this.barToDescribe;
    this.barToDescribe = null;
    await super.draw();
    // Scrolling hides the tooltip, so this waits for the frame in which `find` has scrolled.
    if (bar) requestAnimationFrame(() => bar === this.chosenBar && this.selectInPlace(bar));
  }

  turnTo(page) {
    this.page = page;
    redraw([this]);
  }

  zoomTo(tree, chosenBar) {
    const pad = (tree.to - tree.x) * 0.03 + 0.001;
    this.treeToShow = tree;
    this.chosenBar = chosenBar;
    zoom(this, [tree.x - pad, tree.to + pad]);
  }

  // Return the trees on the current page, and update the controls. A search covers the whole run;
  // without one, only the trees between the two times are listed.
  currentPage([from, to] = [-Infinity, Infinity]) {
    const query = this.search.value.trim().toLowerCase();
    const matches = tree => tree.name === query || tree.trace.toLowerCase().includes(query);
    const isInRange = tree => tree.to >= from && tree.x <= to;
    const trees = this.trees.filter(query ? matches : isInRange).sort(ORDERS[this.order.value]);
    const pages = [[]];
    for (const tree of trees) {
      const last = pages.at(-1);
      if (last.length && rowsOf([...last, tree]) > ROWS_PER_PAGE) pages.push([tree]);
      else last.push(tree);
    }
    if (this.treeToShow) this.page = pages.findIndex(page => page.includes(this.treeToShow));
    this.treeToShow = null;
    this.page = Math.max(0, Math.min(this.page, pages.length - 1));

    this.previousButton.disabled = this.page === 0;
    this.nextButton.disabled = this.page === pages.length - 1;
    const count = `${formatValue(trees.length)} ${trees.length === 1 ? "session" : "sessions"}`;
    this.pageLabel.textContent = `page ${this.page + 1} of ${pages.length}, ${count}`;
    return pages[this.page];
  }

  figure() {
    const trees = this.currentPage(this.zoomX);
    this.shownTrees = trees;
    this.x = this.zoomX ?? this.spec.x.span;
    this.y = [Math.max(this.rowCount, rowsOf(trees)), 0];
    trees.forEach((tree, i) => {
      tree.y = rowsOf(trees.slice(0, i));
      for (const agent of tree.agents) {
        agent.y = tree.y + agent.row + 1;
        for (const bar of agent.bars) bar.y = agent.y;
      }
    });
    const [from, to] = this.x;
    const inView = spans => spans.filter(span => span.to >= from && span.x <= to);
    const bars = inView(trees.flatMap(tree => tree.bars));
    const agents = inView(trees.flatMap(tree => tree.agents));
    this.targets = trees.flatMap(tree => [tree, ...inView(tree.bars)]);

    const slow = bars.filter(bar => bar.waitMs > (this.spec.slow_ms ?? Infinity));
    const circles = {
      x: slow.map(bar => bar.x),
      y: slow.map(bar => bar.y),
      mode: "markers",
      marker: { symbol: "circle-open", size: 11, color: colour("ink") },
    };
    const yaxis = {
      fixedrange: true,
      showgrid: false,
      tickvals: trees.map(tree => tree.y + 1),
      ticktext: trees.map(tree => tree.name),
    };
    return { data: [circles], shapes: this.shapes(trees, agents, bars), labels: [], yaxis };
  }

  // Return the Plotly shapes that draw the trees. An SVG element for each bar would take seconds
  // to draw, so all bars of one colour form a single path, without duplicate strokes.
  shapes(trees, agents, bars) {
    const [from, to] = this.x;
    const pixel = x => Math.round(Math.min(Math.max(this.left(x), 0), this.width));
    const stroke = (y, start, end, minPixels = 0) =>
      `M${pixel(start)},${y}H${Math.max(pixel(end), pixel(start) + minPixels)}`;
    // Plotly clears a shape of this layer only by drawing another in its place, so a path without
    // strokes is still returned.
    const path = (colourName, width, strokes, opacity) => ({
      xsizemode: "pixel", xanchor: from, layer: "between", opacity,
      path: [...new Set(strokes)].join("") || "M0,0",
      line: { color: colour(colourName), width },
    });

    const lifetimes = agents.map(agent => stroke(agent.y, agent.x, agent.to));
    const spawns = agents
      .filter(agent => agent.parent && agent.x >= from)
      .map(agent => `M${pixel(agent.x)},${agent.y}V${agent.parent.y}`);
    const { ok = [], cancelled = [], failed = [] } = Object.groupBy(bars, bar => bar.outcome);
    const frames = bars.filter(bar => bar === this.chosenBar).map(({ x, to: end, y }) => {
      const [left, right] = [pixel(x) - 3, pixel(end) + 3];
      return `M${left},${y - 0.6}H${right}V${y + 0.6}H${left}Z`;
    });
    const barWidth = 0.7 * this.top(1);
    return [
      path("rule", 1, trees.map(tree => stroke(tree.y, from, to))),
      path("muted", 1, [...lifetimes, ...spawns], 0.4),
      path("c0", barWidth, ok.map(bar => stroke(bar.y, bar.firstToken, bar.to, 1))),
      path("muted", barWidth, cancelled.map(bar => stroke(bar.y, bar.firstToken, bar.to, 1))),
      path("c1", barWidth, bars.map(bar => stroke(bar.y, bar.x, bar.firstToken))),
      path("bad", barWidth, failed.map(bar => stroke(bar.y, bar.x, bar.to, 3))),
      path("ink", 2, frames),
    ];
  }

  // Return the request under the pointer, or else the tree whose band the pointer is in.
  targetAt(left, top) {
    const tree = this.shownTrees.findLast(shown => this.top(shown.y) <= top);
    if (!tree) return undefined;
    return super.targetAt(left, top, tree.bars, 12) ?? tree;
  }
}
