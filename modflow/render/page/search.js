// Finding the nodes, modules and repeats that a typed or pasted text names.

// DataParallel, torch.compile, FSDP and peft put these before a checkpoint's keys, and code puts `model.` or
// `self.` before a path. No other prefix is dropped, or `layer9.0.conv1` would find the unrelated `conv1`.
const WRAPPER = /^(module|_orig_mod|_fsdp_wrapped_module|base_model|model|self)\./;

// Return the matches for a text, each with an `item`, and the `name` and `type` under which it was found.
// Paths, classes and aliases are tried first, and then the keys of the state_dict. If neither contains
// the text, the wrappers' prefixes are taken off one by one, and the rest must be the start of a name.
function find(text) {
  const typed = text.trim().replace(/^["']|["'],?$/g, "").toLowerCase();
  if (!typed) return [];
  const framed = new Set(groups.map(group => group.path));
  const paths = [
    ...data.nodes.map((node, item) => ({ item, name: node.id, type: node.type ?? "", aliases: node.aliases })),
    ...groups.map(item => ({ item, name: item.path, type: item.type })),
    ...data.modules.filter(([name]) => !framed.has(name)).map(([name, type, item]) => ({ item, name, type })),
  ];
  const keys = data.keys.map(([name, item]) => ({ item, name, type: "" }));
  const firstFound = (...tests) => tests.flatMap(test => [paths.filter(test), keys.filter(test)]).find(found => found.length) ?? [];
  const contains = part => ({ name, type, aliases = "" }) => `${name}.\n${type}\n${aliases}`.toLowerCase().includes(part);

  // Python's `layers[57].mlp` is the path `layers.57.mlp`. The last dot keeps `layers[5]` from finding layer 57.
  let dotted = typed.replace(/\[["']?(\w+)["']?\]\.?/g, ".$1.").replaceAll("..", ".");
  let found = firstFound(contains(typed), contains(dotted));
  while (!found.length && WRAPPER.test(dotted)) {
    dotted = dotted.replace(WRAPPER, "");
    found = firstFound(({ name }) => `${name}.`.toLowerCase().startsWith(dotted));
  }
  const isExact = ({ name }) => [typed, dotted.replace(/\.$/, "")].includes(name.toLowerCase());
  return found.sort((a, b) => isExact(b) - isExact(a) || startOf(a.item) - startOf(b.item) || endOf(b.item) - endOf(a.item));
}
