/* Compiled once per instruction set, with LK_ISA and LK_ISA_<name> defined. */
#include "exact.h"
#include "gradient.h"
#include "map.h"
#include "mass.h"
#include "noise.h"
#include "scan_mass.h"
#include "select.h"
#include "wide.h"

#define JOIN(a, b) a##b
#define TABLE(isa) JOIN(lk_vector_, isa)
#define QUOTE(text) #text
#define NAME(isa) QUOTE(isa)

const lk_vector TABLE(LK_ISA) = {
    .name = NAME(LK_ISA),
    .exact_block = exact_block,
    .dense_block = dense_block,
    .pack_mask = pack_mask,
    .scan = scan,
    .scan_with_mass = scan_with_mass,
    .collect = collect,
    .collect_block = collect_block,
    .collect_under = collect_under,
    .count_finite = count_finite,
    .keep_keys = keep_keys,
    .find = find,
    .floor_of_best = floor_of_best,
    .group_maxima = group_maxima,
    .range = range,
    .block_ceilings = block_ceilings,
    .bound_blocks = bound_blocks,
    .bound_scores = bound_scores,
    .mass = mass,
    .mass_of_maxima = mass_of_maxima,
    .weigh_keys = weigh_keys,
    .weigh = weigh,
    .moments = moments,
    .map = map,
    .fill = fill,
    .add_logs = add_logs,
    .wide_mass = wide_mass,
    .wide_map = wide_map,
    .gradient = gradient,
};
