package cli

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/moe/moe/cli/internal/describe"
	"github.com/moe/moe/internal/spans"
	"github.com/moe/moe/models"
)

type inspectCommand struct {
	Model    string `arg:"" help:"A checkpoint folder, a .gguf file, or an org/name in the Hugging Face cache."`
	Describe bool   `help:"Print the description of the checkpoint's family, or of the nearest built-in one, to edit for --family."`
	layerFlags
	reportFlags
}

func (*inspectCommand) Help() string {
	return `Prints the family and the MoE layers, and for one layer its banks, formats, bytes and routing rule. It reads no expert's weights.

Examples:

  moe inspect testdata/models/longcat_flash
  moe inspect testdata/models/longcat_flash --describe`
}

func (cmd *inspectCommand) Run(c console) (err error) {
	if cmd.Describe {
		return cmd.describe(c)
	}
	model, err := cmd.load(cmd.Model)
	if err != nil {
		return err
	}
	defer closing(&err, model)
	return cmd.print(c, inspectReport{model.Family(), model.Layers(), model.Present(), model.PredictionLayers(), model.index, describe.Spec(model.spec)})
}

func (cmd *inspectCommand) describe(c console) error {
	options, err := cmd.options()
	if err != nil {
		return err
	}
	text, err := models.NearestFamily(cmd.Model, options)
	if err != nil {
		return err
	}
	return cmd.print(c, descriptionReport{text})
}

type descriptionReport struct {
	Text string `json:"description"`
}

func (r descriptionReport) layout(p *page) {
	for line := range strings.Lines(r.Text) {
		p.row(strings.TrimSuffix(line, "\n"))
	}
}

type inspectReport struct {
	Family  string `json:"family"`
	Layers  []int  `json:"moe_layers"`
	Present []int  `json:"moe_layers_on_disk"`
	Predict []int  `json:"prediction_layers,omitempty"`
	Index   int    `json:"layer"`
	describe.Layer
}

func (r inspectReport) layout(p *page) {
	size := func(bytes int) string { return humanize.Bytes(uint64(bytes)) }
	p.row("family", r.Family)
	p.row("MoE layers", spans.Format(r.Layers))
	if len(r.Present) < len(r.Layers) {
		p.row("on disk", spans.Format(r.Present))
	}
	if len(r.Predict) > 0 {
		p.row("prediction layers", spans.Format(r.Predict))
	}
	p.row(fmt.Sprintf("layer %d", r.Index), fmt.Sprintf("hidden size %d, top-%d, %s", r.Hidden, r.TopK, size(r.Bytes)))
	p.row()
	p.row("bank", "ids", "experts", "width", "format", "bytes")
	for _, b := range r.Banks {
		p.row(b.Name, idRange(b), b.Experts, width(r.Layer, b), cmp.Or(strings.Join(b.Formats, "/"), "-"), size(b.Bytes))
	}
	if s := r.Shared; s != nil {
		p.row("(shared)", "-", 1, s.Width, strings.Join(s.Formats, "/"), size(s.Bytes))
	}
	if s := r.WeightedShared; s != nil {
		p.row("(shared)", "-", s.Experts, s.Width, strings.Join(s.Formats, "/"), size(s.Bytes))
	}
	p.row("(router)", "-", "-", "-", "f32", size(r.RouterBytes))
	for _, rule := range r.Routing {
		p.row()
		p.linef("Routing of %s:", rule.Tokens)
		for i, step := range rule.Steps {
			p.linef("  %d. %s", i+1, step)
		}
	}
	p.row()
	for _, sentence := range r.Computation {
		p.row(sentence)
	}
}
