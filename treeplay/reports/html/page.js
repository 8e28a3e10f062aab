// This script starts the page. The text and the tables are already visible, so it only unpacks
// Plotly and each chart's data, draws the charts, and connects the controls.

// Return the text that `embed_compressed` in page.py put into this element.
function unpack(element) {
  const binary = atob(element.firstChild.textContent);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}

async function startCharts(hosts) {
  const elements = [document.getElementById("plotly"), ...hosts];
  const [plotly, ...specs] = await Promise.all(elements.map(unpack));
  document.head.append(Object.assign(document.createElement("script"), { textContent: plotly }));
  hosts.forEach((host, i) => {
    const spec = JSON.parse(specs[i]);
    charts.push(spec.bars ? new Timeline(host, spec) : new LineChart(host, spec));
    host.ariaBusy = null;
  });
  redraw(charts);
}

// Hide the settings that do not match. A query of --page-size also finds page_size.
function filterSettings(query) {
  const normalize = text => text.toLowerCase().replaceAll("-", "_").replace(/^_+/, "");
  for (const row of document.querySelectorAll(".filtered tbody tr")) {
    row.hidden = !normalize(row.textContent).includes(normalize(query));
  }
}

// Mark the directions in which a table has more to scroll to. report.css draws the cues.
function markOverflow(box) {
  const hiddenPixels = {
    "←": box.scrollLeft,
    "→": box.scrollWidth - box.clientWidth - box.scrollLeft,
    "↑": box.scrollTop,
    "↓": box.scrollHeight - box.clientHeight - box.scrollTop,
  };
  // Sizes are rounded to whole pixels, so a single one may be no overflow at all.
  const arrows = Object.keys(hiddenPixels).filter(arrow => hiddenPixels[arrow] > 1);
  if (arrows.length) box.dataset.more = arrows.join(" ");
  else delete box.dataset.more;
}

for (const box of document.querySelectorAll(".scroll")) {
  box.onscroll = () => markOverflow(box);
  // A cue changes the box's height, which an observer may not do within its own call.
  const observer = new ResizeObserver(() => requestAnimationFrame(box.onscroll));
  [box, ...box.children].forEach(element => observer.observe(element));
}

const chartHosts = [...document.querySelectorAll(".chart")];
if (chartHosts.length) startCharts(chartHosts);
onresize = () => redraw(charts.filter(({ host }) => host.layout?.width !== host.clientWidth));
matchMedia("(prefers-color-scheme: dark)").onchange = () => redraw(charts);
onscroll = () => (tooltip.hidden = true);
// A finger never leaves a chart as a mouse does, so a touch elsewhere closes the tooltip.
onpointerdown = ({ target }) => target.closest(".chart") || activeChart?.select();
resetButton.onclick = () => resetZoom();
document.querySelector("#filter")?.addEventListener("input", event => {
  filterSettings(event.target.value);
});
