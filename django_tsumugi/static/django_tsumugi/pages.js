"use strict";
{
  const parts = (page) => [...page.querySelectorAll("[data-part]")];
  // As the server sent them, so that a part the reader has unfolded does not count as changed.
  const shown = new Map(parts(document).map((part) => [part.id, part.innerHTML]));
  // Present only while the run is live.
  const stale = document.getElementById("stale");

  function replace(part, html) {
    const stops = () => [...part.querySelectorAll("a, summary")];
    const name = (stop) => stop.getAttribute("href") ?? stop.textContent;
    const focused = stops().find((stop) => stop === document.activeElement);
    const unfolded = [...part.querySelectorAll("details[open] > summary")].map(name);
    part.innerHTML = html;
    keepReadable(part);
    for (const stop of stops()) {
      if (unfolded.includes(name(stop))) stop.parentElement.open = true;
    }
    if (focused) stops().find((stop) => name(stop) === name(focused))?.focus({ preventScroll: true });
  }

  // Tells whether the run is still live.
  async function update() {
    // A redirect means that the session has ended.
    const reply = await fetch(location.href, { redirect: "error" });
    if (!reply.ok) throw new Error(reply.statusText);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    for (const { id, innerHTML } of parts(page)) {
      // A node's page gets a graph only once the node has a canvas below it.
      if (!shown.has(id)) return location.reload();
      if (shown.get(id) !== innerHTML) replace(document.getElementById(id), innerHTML);
      shown.set(id, innerHTML);
    }
    return page.getElementById("stale") !== null;
  }

  async function poll() {
    const began = performance.now();
    let live = true;
    try {
      if (!document.hidden) live = await update();
      stale.hidden = true;
    } catch {
      stale.hidden = false;
    }
    // A page that is slow to make is asked for less often.
    const pause = Math.min(Math.max(1000, 5 * (performance.now() - began)), 15000);
    if (live) setTimeout(poll, pause);
  }

  // A graph shrinks to fit its frame, but only so far. A strict CSP would block this as an inline style.
  function keepReadable(container) {
    const svg = container.querySelector(".tsumugi-graph");
    if (svg) svg.style.minWidth = `${0.75 * svg.getAttribute("width")}px`;
  }

  // A graph may be larger than its frame, so this scrolls to the node that matters most.
  function showTrouble(graph) {
    const first = (selector) => graph.querySelector(selector);
    const node = first(".tone-failed, .tone-stalled") ?? first(".tone-running, .tone-waiting") ?? first(".node");
    const overflows = graph.scrollWidth > graph.clientWidth || graph.scrollHeight > graph.clientHeight;
    graph.parentElement.querySelector(".fit").hidden = !overflows;
    const frame = graph.getBoundingClientRect();
    const box = node.getBoundingClientRect();
    if (box.right > frame.right) graph.scrollLeft = box.left - frame.left - (frame.width - box.width) / 2;
    if (box.bottom > frame.bottom) graph.scrollTop = box.top - frame.top - (frame.height - box.height) / 2;
  }

  // The box stands in for a one-line input until it holds a line break. Shift+Enter makes one.
  function submitOnEnter(event) {
    const box = event.target;
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || box.value.includes("\n")) return;
    event.preventDefault();
    box.form.requestSubmit();
  }

  // A password input would drop the line breaks of a pasted key, so a concealed box replaces it.
  function keepLineBreaks(event) {
    const input = event.target;
    const text = event.clipboardData.getData("text");
    if (!/[\r\n]/.test(text.trim())) return;
    event.preventDefault();
    const { id, name, value, selectionStart, selectionEnd } = input;
    const box = Object.assign(document.createElement("textarea"), { id, name, value, rows: 4 });
    Object.assign(box, { className: "vLargeTextField concealed", spellcheck: false });
    box.setRangeText(text, selectionStart, selectionEnd, "end");
    input.replaceWith(box);
    box.focus();
  }

  for (const box of document.querySelectorAll("textarea.line")) box.addEventListener("keydown", submitOnEnter);
  for (const input of document.querySelectorAll("[type=password]")) input.addEventListener("paste", keepLineBreaks);
  keepReadable(document);
  document.querySelectorAll(".graph").forEach(showTrouble);
  document.getElementById("select-all")?.addEventListener("change", ({ target }) => {
    for (const box of target.form.querySelectorAll("[name=run]")) box.checked = target.checked;
  });
  if (stale) setTimeout(poll, 1000);
}
