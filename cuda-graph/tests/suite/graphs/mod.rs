//! Recording, inspecting and patching graphs, and conditionals.
