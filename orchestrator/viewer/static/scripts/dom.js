// The only way that content enters the page. Strings become text nodes, so model text stays text.
//
// Views describe elements with `make`, and `render` changes only what differs from the last description.
// So an element outlives updates, and with it focus, a click under way, scrolling and selected text.

const SVG = "http://www.w3.org/2000/svg";
const NOTHING = { attributes: {} };
const drawn = new WeakMap();

export const find = (selector, within = document) => within.querySelector(selector);

/**
 * `make("a.row", {key, href, onclick}, "text", child)`. The attributes are optional.
 *
 * A child is matched with the last one by its `key`, or else by its place. `created` is called with a new
 * element. In place of children, `(state, update) => children` gives the element a state of its own.
 */
export function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { key, created, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length) attributes.class = classes.join(" ");
  return new Description(tag, key, created, attributes, children);
}

class Description {
  constructor(tag, key, created, attributes, children) {
    Object.assign(this, { tag, key, created, attributes, children });
  }
}

/** Makes these the element's children. Arrays are flattened, and `false`, null and undefined left out. */
export function render(parent, ...children) {
  const record = recordOf(parent);
  const wanted = new Map(keyed(children, ""));
  const nodes = record.children ?? new Map();
  if (!record.children) parent.replaceChildren();
  record.children = nodes;
  for (const [key, node] of nodes) {
    if (wanted.has(key)) continue;
    if (hasFocus(node)) focus(parent); // or the next Tab would start from the top of the page
    node.remove();
    nodes.delete(key);
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const isNew = !nodes.has(key);
    if (isNew) nodes.set(key, create(parent, child));
    const node = nodes.get(key);
    // Moving an element takes its focus, so the others move around it.
    if (node === next || (!isNew && hasFocus(node))) next = node.nextSibling;
    else parent.insertBefore(node, next);
    if (child instanceof Description) patch(node, child);
    else if (node.data !== String(child)) node.data = child;
    if (isNew) child.created?.(node);
  }
}

/** Changes the state of an element whose children are a function, and draws it again. */
export function update(element, changes) {
  const record = recordOf(element);
  record.state = { ...record.state, ...changes };
  const [view] = record.description.children;
  render(
    element,
    view(record.state, (more) => update(element, more)),
  );
}

/** Focuses any element, without scrolling and without making it a stop for Tab. */
export function focus(element) {
  if (element.tabIndex < 0) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

/** Unlike a disabled button, one that is not `enabled` keeps its focus. */
export function button(selector, enabled, onclick, label) {
  return make(selector, { type: "button", "aria-disabled": String(!enabled), onclick: enabled && onclick }, label);
}

export function setOptions(select, options, chosen) {
  render(
    select,
    options.map(([value, label]) => make("option", { key: value, value }, label)),
  );
  if (select.value !== chosen) select.value = chosen;
}

const hasFocus = (node) => node.contains(document.activeElement);

function recordOf(element) {
  if (!drawn.has(element)) drawn.set(element, { description: NOTHING });
  return drawn.get(element);
}

function* keyed(children, path) {
  for (const [place, child] of children.entries()) {
    if (Array.isArray(child)) yield* keyed(child, `${path}${place}.`);
    else if (child !== false && child != null) {
      const name = child.key === undefined ? place : `=${child.key}`;
      yield [`${child.tag} ${path}${name}`, child];
    }
  }
}

function create(parent, child) {
  if (!(child instanceof Description)) return new Text();
  const isSvg = child.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function patch(element, description) {
  const record = recordOf(element);
  if (record.description === description) return;
  // Against the last description, not the element, so that what the reader has opened stays open.
  const [before, now] = [record.description.attributes, description.attributes];
  record.description = description;
  for (const name of Object.keys({ ...before, ...now })) {
    if (before[name] !== now[name]) setAttribute(element, name, now[name], before[name]);
  }
  if (typeof description.children[0] === "function") update(element, {});
  else render(element, description.children);
  // After the children, since a select can only take the value of an option that it has.
  if (description.tag === "select" && element.value !== now.value) element.value = now.value;
}

function setAttribute(element, name, value, before) {
  if (name.startsWith("on")) element[name] = value || null;
  else if (name === "style") {
    for (const each of Object.keys({ ...before, ...value })) {
      if (before?.[each] !== value?.[each]) element.style.setProperty(each, value?.[each] ?? "");
    }
  } else if (value === false || value == null) element.removeAttribute(name);
  else element.setAttribute(name, value);
}
