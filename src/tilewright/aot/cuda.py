"""The launcher for NVIDIA GPUs, which carries its cubins and PTX inside it."""

from __future__ import annotations

from tilewright.aot import ctext
from tilewright.aot.entry import Variant
from tilewright.aot.launcher import Launcher, runtime_part
from tilewright.targets.binary import HostNumber, TensorMap
from tilewright.targets.nvidia.driver import TENSOR_MAP_SWIZZLES, TENSOR_MAP_TYPES


class CudaLauncher(Launcher):
    takes_stream = True

    def definitions(self) -> list[str]:
        variants = self.entry.variants
        most_maps = max(len(variant.kernel.binary.tensor_maps) for variant in variants)
        lines = [f"enum {{ MOST_SLOTS = {len(self.entry.arguments)}, MOST_MAPS = {most_maps} }};\n"]
        lines.append(runtime_part("cuda.c"))
        rows = []
        for number, variant in enumerate(variants):
            binary, options = variant.kernel.binary, variant.kernel.options
            lines += [ctext.byte_array(f"cubin{number}", binary.image)] if binary.image else []
            lines.append(ctext.byte_array(f"ptx{number}", binary.asm["ptx"].encode() + b"\0"))
            fields = {
                "symbol": ctext.string(binary.name),
                "cubin": f"cubin{number}" if binary.image else "NULL",
                "ptx": f"ptx{number}",
                "threads": binary.threads,
                "shared_bytes": binary.shared_bytes,
                "spare_shared_bytes": binary.spare_shared_bytes,
                "resident_blocks": binary.resident_blocks,
                "paired": int(binary.paired),
                "has_maps": int(bool(binary.tensor_maps)),
                "cooperative": int(options.launch_cooperative_grid),
                "dependent": int(options.launch_pdl),
            }
            rows.append("    {" + ", ".join(f".{name} = {value}" for name, value in fields.items()) + "},")
        return [*lines, "\nstatic Variant variants[] = {", *rows, "};\n"]

    def call(self, number: int, variant: Variant) -> list[str]:
        recipes = [f"    {_recipe(recipe, variant)}," for recipe in variant.kernel.binary.tensor_maps]
        maps = f"recipes, {len(recipes)}" if recipes else "NULL, 0"
        call = f"return launch(&variants[{number}], stream, grid, slots, {len(variant.passed)}, {maps});"
        return ["MapRecipe recipes[] = {", *recipes, "};", call] if recipes else [call]


def _recipe(recipe: TensorMap, variant: Variant) -> str:
    def spell(number: HostNumber) -> str:
        terms = [
            " * ".join([f"UINT64_C({coefficient % 2**64})", *(f"(uint64_t)a{variant.passed[at]}" for at in factors)])
            for coefficient, factors in number.terms
        ]
        return " + ".join(terms) or "0"

    kinds = f"{TENSOR_MAP_TYPES[recipe.element_bytes]}, {TENSOR_MAP_SWIZZLES[recipe.swizzle_bytes]}"
    box = ", ".join(map(str, recipe.box))
    extents, strides = (", ".join(map(spell, numbers)) or "0" for numbers in (recipe.extents, recipe.strides))
    return f"{{{kinds}, {len(recipe.box)}, {{{box}}}, {spell(recipe.address)}, {{{extents}}}, {{{strides}}}}}"
