// Starts the page. Its text is there already; Plotly and the charts' data are unpacked behind it.
function unpack(holder) {
  const text = atob(holder.firstChild.textContent), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const hosts = [...document.querySelectorAll(".chart")];
if (hosts.length) Promise.all([document.getElementById("plotly"), ...hosts].map(unpack)).then(([plotly, ...specs]) => {
  document.head.append(Object.assign(document.createElement("script"), { textContent: plotly }));
  charts.push(...specs.map(text => JSON.parse(text)).map((spec, i) => new (spec.bars ? Timeline : LineChart)(hosts[i], spec)));
  hosts.forEach(host => (host.ariaBusy = null));
  redraw(charts);
});
onresize = () => redraw(charts.filter(({ host }) => host.layout?.width !== host.clientWidth));
matchMedia("(prefers-color-scheme: dark)").onchange = () => redraw(charts);
onscroll = () => (tip.hidden = true);
reset.onclick = () => zoom();
document.querySelector("#filter")?.addEventListener("input", ({ target }) => {
  const plain = text => text.toLowerCase().replaceAll("-", "_").replace(/^_+/, "");
  for (const row of document.querySelectorAll(".filtered tbody tr")) row.hidden = !plain(row.textContent).includes(plain(target.value));
});
