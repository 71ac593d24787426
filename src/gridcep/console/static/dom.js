// Views describe elements with `h`, and `patch` changes only what differs, so focus and scrolling survive.
// Text reaches the page through textContent alone.

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = new Set(["value", "checked"]);
const drawn = new WeakMap();

/** `selector` is a tag and its classes, as in "p.note". Children may be text, arrays, or null and false. */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { key, class: more, ...rest } = props ?? {};
  return {
    tag,
    key,
    children,
    props: { ...rest, class: [...classes, more].filter(Boolean).join(" ") || null },
  };
}

export function patch(parent, children) {
  const wanted = new Map(flatten(children, ""));
  const existing = new Map();
  for (const node of [...parent.childNodes]) {
    const id = drawn.get(node)?.id;
    if (wanted.has(id)) existing.set(id, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [id, child] of wanted) {
    const node = existing.get(id) ?? create(parent, child);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    update(node, child, id);
  }
}

/** A child without a key is known by its position, which an absent sibling does not change. */
function* flatten(children, path) {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* flatten(child, `${path}${index}.`);
    else if (child?.tag)
      yield [`${path}${child.key === undefined ? index : `#${child.key}`}:${child.tag}`, child];
    else if (child != null && child !== false) yield [`${path}${index}`, String(child)];
  }
}

function create(parent, child) {
  if (typeof child === "string") return document.createTextNode("");
  const inPicture = child.tag === "svg" || parent.namespaceURI === SVG;
  return inPicture ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function update(node, child, id) {
  const before = drawn.get(node)?.child;
  drawn.set(node, { id, child });
  if (child === before) return;
  if (typeof child === "string") {
    node.textContent = child;
    return;
  }
  // Children first, since a select cannot take a value before it has the option.
  patch(node, child.children);
  for (const name of Object.keys({ ...before?.props, ...child.props })) {
    assign(node, name, child.props[name], before?.props[name]);
  }
}

function assign(node, name, value, old) {
  // A handler that happened to return false would cancel its event.
  if (name.startsWith("on")) node[name] = value ? (event) => void value(event) : null;
  else if (PROPERTIES.has(name)) {
    if (node[name] !== value) node[name] = value;
  } else if (name === "style") {
    for (const key of Object.keys({ ...old, ...value })) node.style.setProperty(key, value?.[key] ?? null);
  } else if (value !== old) {
    if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
}
