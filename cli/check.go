package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/moe/moe/cli/internal/describe"
	"github.com/moe/moe/cli/internal/dump"
	"github.com/moe/moe/cli/internal/parity"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/budget"
)

type checkCommand struct {
	Model string `arg:"" help:"A checkpoint folder, a .gguf file, or an org/name in the Hugging Face cache."`
	Case  string `arg:"" help:"The port's dump: safetensors, .npz or a folder of .npy files, with input and any of ids, weights and output."`
	Input string `help:"Take input, and whatever else went into the layer, from this file; the dump may then be the output alone, as .npy." placeholder:"IN"`
	layerFlags
	poolFlags
	Precision    string  `default:"auto" enum:"auto,f32,f16,bf16" group:"Limits" help:"The type whose rounding to allow for: ${enum}. auto tells it from the dump."`
	Tie          float64 `group:"Limits" help:"How close selection scores must be for a near-tie (default: 1e-6, or 4 float32 steps)." placeholder:"F"`
	WeightsLimit float64 `group:"Limits" help:"How far a mixing weight may be off, beyond rounding (default: 1e-5)." placeholder:"F"`
	OutputLimit  float64 `group:"Limits" help:"The root-mean-square of the output rows' errors (default: 2.5e-2 for quantized weights, 1e-2 for 16-bit ones or a bf16 port, 1e-4 for float32)." placeholder:"F"`
	deviceFlags
	reportFlags
}

func (*checkCommand) Help() string {
	return `Names the first stage and token that differ, and the mistake behind it if that is a known one. Slots may come in any order. Neither a near-tie nor the rounding of a 16-bit port is a fault; a fault exits with 1.

Example:

  moe check testdata/models/mixtral testdata/models/mixtral/case.safetensors`
}

func (cmd *checkCommand) Validate() error {
	if least, most := min(cmd.Tie, cmd.WeightsLimit, cmd.OutputLimit), max(cmd.Tie, cmd.WeightsLimit, cmd.OutputLimit); !(least >= 0 && most <= 1) {
		return errors.New("--tie, --weights-limit and --output-limit must be from 0 to 1")
	}
	return nil
}

func (cmd *checkCommand) Run(ctx context.Context, c console) error {
	if cmd.all() {
		return cmd.checkAll(ctx, c)
	}
	r, err := cmd.compare(ctx, c)
	if err != nil {
		return err
	}
	return errors.Join(cmd.print(c, r), r.Err())
}

// compare checks one layer. A fault of the port is in the report, and is no error.
func (cmd *checkCommand) compare(ctx context.Context, c console) (r checkReport, err error) {
	model, err := cmd.load(cmd.Model)
	if err != nil {
		return r, err
	}
	defer closing(&err, model)
	port, err := cmd.read(model.spec, model.index)
	if err != nil {
		return r, err
	}
	device, err := cmd.open(c)
	if err != nil {
		return r, err
	}
	defer closing(&err, device)
	options := parity.Options{Limits: parity.Limits{Tie: cmd.Tie, Weights: cmd.WeightsLimit, Output: cmd.OutputLimit}}
	options.Precision = map[string]experts.Type{"f32": experts.F32, "f16": experts.F16, "bf16": experts.BF16}[cmd.Precision]
	done := c.busy("comparing", describe.Spec(model.spec).Bytes)
	report, err := parity.Compare(ctx, device.Device, model.spec, port, options)
	done()
	if err != nil {
		return r, err
	}
	r = checkReport{Family: model.Family(), Layer: model.index, OK: report.Err() == nil, Report: report}
	if port.Types == nil && len(model.spec.Routers) > 1 {
		r.Note = dump.Untyped
	}
	return r, nil
}

// read returns the port's dump, with its ids numbered as the layer's.
func (cmd *checkCommand) read(spec experts.Spec, layer int) (port *dump.Run, err error) {
	file, err := dump.OpenResult(cmd.Case, cmd.Input, layer)
	if err != nil {
		return nil, err
	}
	defer closing(&err, file)
	const copies = 12 // of the rows: the dump's, and ours for each way that a token may have been rounded or routed
	if err := budget.Host(copies, decodedBytes(file, "input")); err != nil {
		return nil, naming(cmd.Case, err)
	}
	if port, err = file.Input(spec); err != nil {
		return nil, err
	}
	if err := file.ReadResult(port); err != nil {
		return nil, err
	}
	if port.Tokens == 0 {
		return nil, fmt.Errorf("%s has no tokens to compare", cmd.Case)
	}
	if cmd.PoolIDs {
		port.JoinPools(spec.Routers)
	}
	return port, nil
}

type checkReport struct {
	Family string `json:"family"`
	Layer  int    `json:"layer"`
	OK     bool   `json:"ok"`
	Note   string `json:"note,omitempty"`
	*parity.Report
}

func (r checkReport) layout(p *page) {
	p.linef("%s, layer %d: %d tokens", r.Family, r.Layer, r.Tokens)
	if r.Note != "" {
		p.linef("note: %s", r.Note)
	}
	if allowed := r.Precision.String(); allowed != "" {
		p.linef("%s", allowed)
	}
	p.row()
	for _, s := range r.Stages {
		switch {
		case len(s.Tokens) > 0:
			p.row(s.Name, s.Verdict, fmt.Sprintf("in %d of %d tokens; first token %d: %s", len(s.Tokens), r.Tokens, s.Tokens[0], s.Detail))
		default:
			p.row(s.Name, s.Verdict, cmp.Or(s.Detail, map[parity.Verdict]string{parity.Match: "in every token", parity.Absent: "from the dump"}[s.Verdict]))
		}
		if s.Cause != "" {
			p.row("", "cause", s.Cause)
		}
	}
}
