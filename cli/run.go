package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/moe/moe/cli/internal/describe"
	"github.com/moe/moe/models/tensorfile"
)

const runTokens = 16

type runCommand struct {
	Model    string `arg:"" help:"A checkpoint folder, a .gguf file, or an org/name in the Hugging Face cache."`
	Output   string `help:"Write output [T,H], ids [T,U] and weights [T,U] to this safetensors file." placeholder:"OUT"`
	Quantize string `help:"Quantize the float experts to q8_0, q4_0, q4_K, mxfp4 or f8_e4m3, and report the error that costs." placeholder:"TYPE"`
	arithmeticFlags
	passFlags
	offloadFlags
	parallelFlags
	reportFlags
}

func (*runCommand) Help() string {
	return `Prints the slots that each bank ran, the slots that were skipped, and the time.

Examples:

  moe run testdata/models/ernie4_5_vl_moe
  moe run MODEL --layer 3 --input in.safetensors --output out.safetensors
  moe run MODEL --layer all --input capture.safetensors --top-k 4
  moe run MODEL --quantize q4_K
  moe run MODEL --top-k 4 --min-share 0.3 --min-slots 2 --ban 0,7
  moe run MODEL --gpu-memory 8GiB --host-memory 25%
  mpirun -n 4 moe run MODEL --parallel mpi --output out.safetensors`
}

func (cmd *runCommand) Validate() (err error) {
	cmd.arithmetic, cmd.offload, cmd.output, cmd.compares = cmd.arithmeticFlags, cmd.offloadFlags, cmd.Output, true
	if cmd.all() && cmd.Parallel != "" {
		return errors.New("--parallel runs one layer, not --layer all")
	}
	if cmd.HostMemory != nil && (cmd.Quantize != "" || cmd.Parallel != "") {
		return errors.New("--host-memory reads experts as the checkpoint stores them, so it goes with neither --quantize nor --parallel")
	}
	if cmd.Quantize != "" {
		if cmd.quantizer, err = parseQuantizer(cmd.Quantize); err != nil {
			return err
		}
	}
	return cmp.Or(cmd.validate(), cmd.validateParallel(), sparing(cmd.Output, cmd.Input, cmd.Balance), validateOutput(cmd.Output, cmd.Model))
}

func (cmd *runCommand) Run(ctx context.Context, c console) error {
	if cmd.all() {
		return cmd.runAll(ctx, c)
	}
	run := cmd.run
	if cmd.Parallel != "" {
		run = cmd.runAsRank
	}
	p, err := run(ctx, c, cmd.Model, runTokens)
	if err != nil || p == nil {
		return err
	}
	if cmd.Output != "" {
		if err := saving(ctx, func(context.Context) error { return tensorfile.Write(cmd.Output, p.result().Result()...) }); err != nil {
			return err
		}
	}
	return cmd.print(c, newRunReport(p))
}

type runReport struct {
	Family       string         `json:"family"`
	Layer        int            `json:"layer"`
	Tokens       int            `json:"tokens"`
	VisionTokens int            `json:"vision_tokens"`
	Note         string         `json:"note,omitempty"`
	Slots        int            `json:"slots_per_token"`
	Banks        []bankUse      `json:"banks"`
	Skipped      int            `json:"skipped_slots"`
	Unfilled     int            `json:"unfilled_tokens"`
	Routing      *routingChange `json:"routing,omitempty"`
	Quantization *quantization  `json:"quantization,omitempty"`
	Ranks        []rankUse      `json:"ranks,omitempty"`
	Offload      *offloadUse    `json:"offload,omitempty"`
	timing
	summary describe.Layer
}

type bankUse struct {
	describe.Bank
	Slots int `json:"slots"`
	// Masked counts the slots that are -1 behind this bank's mask.
	Masked int `json:"masked_slots"`
}

// timing is where a call ran, and how long it took with its copies.
type timing struct {
	Device string  `json:"device"`
	Path   string  `json:"path"`
	Millis float64 `json:"milliseconds"`
}

func (t timing) layout(p *page) {
	p.row("device", t.Device)
	p.row("path", t.Path)
	p.row("time", fmt.Sprintf("%.3f ms (one cold call; see moe bench)", t.Millis))
}

func newRunReport(p *pass) runReport {
	r := runReport{
		Family: p.family, Layer: p.index, Tokens: p.Tokens, Note: p.note, Slots: p.Slots, Skipped: p.Skipped, Unfilled: p.Unfilled,
		timing: timing{p.device, p.Path, p.took.Seconds() * 1e3}, summary: p.layer, Routing: p.change, Quantization: p.cost, Ranks: p.ranks, Offload: p.offload,
	}
	for _, kind := range p.types {
		r.VisionTokens += int(min(kind, 1))
	}
	for i, bank := range p.layer.Banks {
		r.Banks = append(r.Banks, bankUse{bank, p.Banks[i].Slots, p.Tokens*p.Slots - p.Banks[i].Slots})
	}
	return r
}

func (r runReport) layout(p *page) {
	mix := ""
	if r.VisionTokens > 0 {
		mix = fmt.Sprintf(" (%d text, %d vision)", r.Tokens-r.VisionTokens, r.VisionTokens)
	}
	p.linef("%s, layer %d: %d tokens%s, top-%d, %d slots", r.Family, r.Layer, r.Tokens, mix, r.Slots, r.Tokens*r.Slots)
	if r.Note != "" {
		p.linef("note: %s", r.Note)
	}
	p.row()
	p.row("bank", "ids", "expert width", "slots run", "skipped by its mask (-1)")
	for _, b := range r.Banks {
		p.row(b.Name, idRange(b.Bank), width(r.summary, b.Bank), b.Slots, b.Masked)
	}
	p.row()
	layoutRanks(p, r.Ranks)
	p.row("skipped", fmt.Sprintf("%d of %d slots went to no bank", r.Skipped, r.Tokens*r.Slots))
	if r.Unfilled > 0 {
		p.row("unfilled", fmt.Sprintf("%d tokens found fewer experts than they have slots", r.Unfilled))
	}
	if shared := r.summary.Shared; shared != nil {
		p.row("shared", fmt.Sprintf("one expert of width %d, outside the slots", shared.Width))
	}
	if shared := r.summary.WeightedShared; shared != nil {
		p.row("shared", fmt.Sprintf("%d experts of width %d that the router weights, outside the slots", shared.Experts, shared.Width))
	}
	if r.Routing != nil {
		r.Routing.layout(p)
	}
	if r.Quantization != nil {
		r.Quantization.layout(p)
	}
	r.Offload.layout(p)
	r.timing.layout(p)
}

func idRange(b describe.Bank) string { return fmt.Sprintf("%d-%d", b.FirstID, b.FirstID+b.Experts-1) }

func width(l describe.Layer, b describe.Bank) string {
	if b.Identity {
		return "none"
	}
	return strings.TrimSuffix(fmt.Sprintf("%d (%s)", b.Width, l.Size(b)), " ()")
}
