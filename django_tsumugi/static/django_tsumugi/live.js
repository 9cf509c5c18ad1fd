// Keeps a page up to date. It fetches the page's own address, and patches each element that has
// data-part to match. Elements are changed in place, so the reader loses nothing:
//
// - Nothing changes between the press and the release of a click.
// - What holds the focus, a ticked box or some of the selection is neither removed nor moved, and
//   selected text stays as it is. That part of the update follows once the reader lets go.
// - An element with data-still is left alone, as is whether a <details> is open.
// - The children of one with data-steady keep their places while they are pointed at or ticked.
"use strict";
{
  // Present only on a page that can change.
  const stale = document.getElementById("stale");
  const READERS_ATTRIBUTES = ["open", "style"];
  const canHover = matchMedia("(hover: hover)");
  let latest = null;
  let isPressed = false;
  // Whether some of the latest page has been held back.
  let isBehind = false;

  function isSelected(node) {
    const selection = getSelection();
    return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
  }

  const isTicked = (node) => Boolean(node.querySelector?.("[name=run]:checked"));
  const isInUse = (node) => node.contains(document.activeElement) || isSelected(node) || isTicked(node);

  // What makes two nodes the same one. Those that share a key are paired in order.
  function keyOf(node) {
    if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
    const term = node.firstElementChild?.nodeName === "DT" ? node.firstElementChild.textContent : "";
    const path = node.getAttribute("href")?.split("?")[0];
    return `${node.nodeName} ${node.id || node.dataset.key || node.dataset.node || path || term}`;
  }

  function patch(node, wanted) {
    if (node.isEqualNode(wanted) || node.hasAttribute?.("data-still")) return;
    if (node.nodeType !== Node.ELEMENT_NODE) {
      if (isSelected(node)) isBehind = true;
      else node.data = wanted.data;
    } else if (node.type === "hidden" && isTicked(node.parentElement)) {
      // An action is for the run as it was when it was ticked.
      isBehind = true;
    } else {
      patchAttributes(node, wanted);
      patchChildren(node, wanted);
    }
  }

  function patchAttributes(node, wanted) {
    for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
      const value = wanted.getAttribute(name);
      if (READERS_ATTRIBUTES.includes(name) || value === node.getAttribute(name)) continue;
      if (value === null) node.removeAttribute(name);
      else node.setAttribute(name, value);
    }
  }

  // Gives each wanted child with the present one that it is, if any, and the present ones left over.
  function pairChildren(parent, wanted) {
    const byKey = new Map();
    for (const child of parent.childNodes) {
      const key = keyOf(child);
      if (!byKey.has(key)) byKey.set(key, []);
      byKey.get(key).push(child);
    }
    const pairs = [...wanted.childNodes].map((child) => [byKey.get(keyOf(child))?.shift(), child]);
    return [pairs, [...byKey.values()].flat()];
  }

  function patchChildren(parent, wanted) {
    const [pairs, leftOver] = pairChildren(parent, wanted);
    for (const [node, child] of pairs) if (node) patch(node, child);
    const isPointedAt = () => canHover.matches && parent.matches(":hover");
    const isSteady = parent.hasAttribute("data-steady") && (isPointedAt() || isTicked(parent));
    const kept = new Set(leftOver.filter((node) => isSteady || isInUse(node)));
    for (const node of leftOver) {
      if (kept.has(node)) node.classList?.add("gone");
      else node.remove();
    }
    const isHeld = isSteady && (kept.size > 0 || pairs.some(([node]) => !node));
    isBehind ||= isHeld || kept.size > 0;
    if (parent.hasAttribute("data-steady")) document.getElementById("held")?.classList.toggle("shown", isHeld);
    if (!isSteady) arrange(parent, pairs, kept);
  }

  // Moving a node would take its focus and selection, so the others are moved around one in use.
  function arrange(parent, pairs, kept) {
    let next = parent.firstChild;
    for (const [present, child] of pairs) {
      const node = present ?? document.importNode(child, true);
      while (kept.has(next)) next = next.nextSibling;
      if (node === next || (present && isInUse(node))) next = node.nextSibling;
      else parent.insertBefore(node, next);
    }
  }

  function show() {
    isBehind = isPressed;
    if (isPressed) return;
    for (const wanted of latest.querySelectorAll("[data-part]")) {
      const part = document.getElementById(wanted.id);
      if (part) patch(part, wanted);
    }
    document.dispatchEvent(new Event("tsumugi:updated"));
  }

  // After the event that is under way, since a click follows its pointerup.
  function catchUp() {
    setTimeout(() => isBehind && show());
  }

  async function update() {
    // A redirect means that the session has ended.
    const options = { redirect: "error", headers: { "X-Tsumugi-Update": "1" }, signal: AbortSignal.timeout(60000) };
    const reply = await fetch(location.href, options);
    if (reply.status === 404) {
      stale.textContent = "What this page shows is no longer kept.";
    }
    if (!reply.ok) throw new Error(reply.statusText);
    latest = new DOMParser().parseFromString(await reply.text(), "text/html");
    show();
  }

  // In milliseconds, or 0 once the page can no longer change.
  const interval = () => 1000 * ((latest ?? document).getElementById("stale")?.dataset.every ?? 0);

  async function poll() {
    const began = performance.now();
    try {
      if (!document.hidden) {
        await update();
        stale.hidden = true;
      }
    } catch {
      stale.hidden = false;
    }
    // A page that is slow to make is asked for less often.
    if (interval()) setTimeout(poll, Math.min(Math.max(interval(), 5 * (performance.now() - began)), 15000));
  }

  if (stale) {
    addEventListener("pointerdown", () => (isPressed = true), true);
    // A menu or a drag swallows the release.
    for (const name of ["pointerup", "pointercancel", "contextmenu", "dragend", "pointermove"]) {
      addEventListener(name, (event) => {
        if (!isPressed || (name === "pointermove" && event.buttons)) return;
        isPressed = false;
        catchUp();
      }, true);
    }
    for (const name of ["selectionchange", "focusout", "change"]) document.addEventListener(name, catchUp);
    for (const list of document.querySelectorAll("[data-steady]")) list.addEventListener("pointerleave", catchUp);
    setTimeout(poll, interval());
  }
}
