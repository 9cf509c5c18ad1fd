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

  // An action on all runs that match goes a piece for each request, until it ends or is stopped.
  async function postPieces(event) {
    event.preventDefault();
    const form = event.target;
    const [go, stop] = form.querySelectorAll("[type=submit], [type=button]");
    const broken = document.getElementById("broken");
    stop.onclick = () => (stop.disabled = true);
    [go.disabled, stop.hidden, stop.disabled, broken.hidden] = [true, false, false, true];
    let label = "Continue";
    try {
      while (form.querySelector("[name=tally]") && !stop.disabled) {
        const body = new URLSearchParams(new FormData(form));
        const reply = await fetch(location.href, { method: "POST", body, redirect: "error" });
        if (!reply.ok) throw new Error(reply.statusText);
        const page = new DOMParser().parseFromString(await reply.text(), "text/html");
        for (const id of ["tally", "reasons"]) {
          const [shown, latest] = [document, page].map((each) => each.getElementById(id));
          if (!shown.isEqualNode(latest)) shown.replaceChildren(...latest.childNodes);
        }
        // An option was refused, so nothing has begun.
        if (form.querySelector("#tally [role=alert]")) {
          label = page.querySelector("#pieces [type=submit]").value;
          break;
        }
      }
    } catch {
      broken.hidden = false;
    }
    [go.value, go.disabled, go.hidden, stop.hidden] = [label, false, !form.querySelector("[name=tally]"), true];
  }

  document.getElementById("pieces")?.addEventListener("submit", postPieces);
  // The list of what will run must be that of the chosen node, so nothing is resumed until it is.
  document.getElementById("from-node")?.addEventListener("change", ({ target }) => {
    document.querySelector(".submit-row [type=submit]").disabled = true;
    target.form.requestSubmit();
  });
  for (const box of document.querySelectorAll("textarea.line")) box.addEventListener("keydown", submitOnEnter);
  for (const input of document.querySelectorAll("[type=password]")) input.addEventListener("paste", keepLineBreaks);
  fitGraphs();
  document.addEventListener("tsumugi:updated", fitGraphs);
  addEventListener("resize", fitGraphs);
  document.getElementById("select-all")?.addEventListener("change", ({ target }) => {
    for (const box of target.form.querySelectorAll("[name=run]")) box.checked = target.checked;
  });
}
