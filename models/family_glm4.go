package models

func init() {
	add(Family{
		Name:    "glm4_moe",
		Aliases: []string{"Glm4MoeForCausalLM"},
		Layers:  deepseekLayers(1),
		Layer:   deepseekV3Layer(1, 1, 1),
		gguf:    deepseekV3Rule("glm4moe"),
	})
}
