// Small aids for the graph, the forms and the list. Every page works without them.
"use strict";
{
  const seenGraphs = new WeakSet();

  function fitGraphs() {
    for (const graph of document.querySelectorAll(".graph")) {
      // It shrinks to fit its frame, but only so far. A strict CSP would block this as an inline style.
      const svg = graph.querySelector(".tsumugi-graph");
      svg.style.minWidth = `${0.75 * svg.getAttribute("width")}px`;
      const overflows = graph.scrollWidth > graph.clientWidth || graph.scrollHeight > graph.clientHeight;
      const fit = graph.parentElement.querySelector(".fit");
      fit.hidden = !overflows && !fit.control.checked;
      if (!seenGraphs.has(graph)) showTrouble(graph);
      seenGraphs.add(graph);
    }
  }

  // A graph may be larger than its frame, so this scrolls to the node that matters most.
  function showTrouble(graph) {
    const first = (selector) => graph.querySelector(selector);
    const node = first(".tone-failed, .tone-stalled") ?? first(".tone-running, .tone-waiting") ?? first(".node");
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
  fitGraphs();
  document.addEventListener("tsumugi:updated", fitGraphs);
  addEventListener("resize", fitGraphs);
  document.getElementById("select-all")?.addEventListener("change", ({ target }) => {
    for (const box of target.form.querySelectorAll("[name=run]")) box.checked = target.checked;
  });
}
