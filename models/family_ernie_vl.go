package models

import (
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/spans"
	"github.com/moe/moe/router"
)

func init() {
	add(Family{
		Name:    "ernie4_5_vl_moe",
		Aliases: []string{"ernie4_5_moe_vl", "ernie4_5_vl_moe_text", "Ernie4_5_VLMoeForConditionalGeneration"},
		Layers:  ernieVLLayers,
		Layer:   ernieVLLayer,
	})
}

func ernieVLLayers(c *Config) []int {
	if kinds := Setting[[]string](c, "mlp_layer_types", nil); kinds != nil {
		if count := c.Size("num_hidden_layers"); len(kinds) != count {
			c.Failf("mlp_layer_types has %d entries, but num_hidden_layers is %d", len(kinds), count)
		}
		return c.LayersWhere(func(layer int) bool { return layer < len(kinds) && kinds[layer] == "sparse" })
	}
	first, last := perPool(c, "moe_layer_start_index", 1), perPool(c, "moe_layer_end_index", -1)
	text, vision := ernieLayers(c, first[0], last[0]), ernieLayers(c, first[1], last[1])
	if spans.Format(text) != spans.Format(vision) {
		c.Failf("%w", unsupportedf("moe_layer_start_index and moe_layer_end_index give text experts to layers %s but vision experts to %s",
			spans.Format(text), spans.Format(vision)))
	}
	return text
}

func ernieVLLayer(b *Block) experts.Spec {
	count := b.size(router.MaxExperts, expertKeys, func(key string) int {
		counts := perPool(b.Config, key, 1)
		if counts[0] != counts[1] {
			b.Failf("%w", unsupportedf("%s is %v, and only equal pools are supported", key, counts))
		}
		return counts[0]
	})
	var spec experts.Spec
	var widths [2]int
	for pool, name := range []string{"text", "vision"} {
		widths[pool] = b.size(maxSize, []string{"moe_intermediate_size"}, func(key string) int { return perPool(b.Config, key, 1)[pool] })
		l, suffix := layout{count: count, width: widths[pool]}, []string{"", "_1"}[pool]
		r := router.Router{Experts: count, TopK: b.topK()}
		var bias []float32
		// The names tell the layout, since transformers saves the published ones under its own config.
		switch b.oneOf("experts.", "text_moe.", "switch_mlp") {
		case "text_moe.":
			r.Weights, bias = b.Floats(name+"_moe.gate.weight", count, b.hidden), b.Floats(name+"_moe.gate."+ernieBias, count)
			l.prefix = name + "_moe.experts."
		case "switch_mlp": // MLX
			r.Weights, bias = b.Floats("gate"+suffix+".weight", count, b.hidden), b.Floats("e_score_correction_bias"+suffix, count)
			l.mlx = "switch_mlp" + suffix + "."
		default:
			r.Weights = transpose(b.Floats("gate.weight"+suffix, b.hidden, count), count)
			bias = pick(b.Floats(ernieBias, 2, count), pool*count, count, 1)
			l.first = pool * count
		}
		spec.Routers = append(spec.Routers, ernieRouter(b, r, bias))
		spec.Banks = append(spec.Banks, experts.Bank{Name: name, Experts: b.bank(l)})
	}
	spec.Shared = b.shared("moe_num_shared_experts", widths[0])
	return spec
}

// perPool reads a key that is one number or a list, [text, vision].
func perPool(c *Config, key string, fallback int) [2]int {
	if !c.has(key) || c.values[key][0] != '[' {
		n := Setting(c, key, fallback)
		return [2]int{n, n}
	}
	if list := Setting[[]int](c, key, nil); len(list) == 2 {
		return [2]int(list)
	}
	c.Failf("%s is %s, want [text, vision]", key, c.show(key))
	return [2]int{fallback, fallback}
}

// transpose turns a matrix of so many columns into one of so many rows.
func transpose(values []float32, cols int) []float32 {
	var rows []float32
	for col := range cols {
		rows = append(rows, pick(values, col, len(values)/cols, cols)...)
	}
	return rows
}
