package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/moe/moe/cli/internal/describe"
	"github.com/moe/moe/cli/internal/stats"
	"github.com/moe/moe/experts"
	"github.com/moe/moe/internal/capture"
	"github.com/moe/moe/internal/prune"
	"github.com/moe/moe/internal/spans"
	"github.com/moe/moe/models"
)

type pruneCommand struct {
	Model  string        `arg:"" help:"A checkpoint folder, a .gguf file, or an org/name in the Hugging Face cache."`
	Output string        `help:"The new checkpoint: a folder or a .gguf file, as MODEL is." placeholder:"OUT" required:""`
	Remove []int         `help:"Drop these experts from every MoE layer." placeholder:"ID"`
	Share  float64       `help:"Drop this share of each layer's experts: those with the lowest score in --by." placeholder:"F"`
	By     string        `help:"A capture, a trace, a dump, a table of counts or the output of moe stats --json, with every MoE layer." placeholder:"FILE"`
	Score  capture.Score `help:"What an expert is worth: importance (the default for a capture), weight, count (the default otherwise) or random." placeholder:"SCORE"`
	Seed   uint64        `help:"The seed of --score random." placeholder:"N"`
	Family string        `help:"Read the checkpoint by this description of a family, whatever its type." placeholder:"FILE"`
	reportFlags
}

func (*pruneCommand) Help() string {
	return `Writes a whole checkpoint without those experts, and never changes MODEL. The experts that stay are copied bit for bit and renumbered in order. moe run MODEL --remove gives a layer's output beforehand.

Examples:

  moe prune MODEL --remove 1,4 --output smaller
  moe prune model.gguf --share 0.25 --by capture.safetensors --output smaller.gguf`
}

func (cmd *pruneCommand) Validate() error {
	switch byLoad := cmd.Share != 0 || cmd.By != ""; {
	case byLoad == (len(cmd.Remove) > 0):
		return errors.New("give either --remove, or --share and --by")
	case byLoad && (cmd.By == "" || !(cmd.Share > 0 && cmd.Share < 1)):
		return errors.New("--share takes a number between 0 and 1, and needs --by")
	case !byLoad && cmd.Score != "" || cmd.Seed != 0 && cmd.Score != capture.Random:
		return errors.New("--score goes with --share, and --seed with --score random")
	}
	_, err := capture.Totals{}.Scores(cmp.Or(cmd.Score, capture.Count), 0, 0)
	return naming("--score", err)
}

func (cmd *pruneCommand) Run(ctx context.Context, c console) (err error) {
	options, err := layerFlags{Family: cmd.Family}.options()
	if err != nil {
		return err
	}
	model, err := models.Open(cmd.Model, options)
	if err != nil {
		return err
	}
	defer closing(&err, model)
	choose := func(int, experts.Spec) ([]int, error) { return cmd.Remove, nil }
	if cmd.By != "" {
		if choose, err = cmd.least(ctx, model); err != nil {
			return err
		}
	}
	job, err := prune.Prepare(model, choose)
	if err != nil {
		return err
	}
	defer closing(&err, job)
	bar := c.progress("writing", job.After, max(job.After, 1))
	err = saving(ctx, func(ctx context.Context) error {
		return job.Write(ctx, cmd.Output, options, func(bytes int) { _ = bar.Add(bytes) }) // a bar that cannot be drawn is no reason to stop
	})
	if _ = bar.Finish(); err != nil {
		return err
	}
	return cmd.print(c, pruneReport{model.Family(), cmd.Output, cmd.Score, job.Layers, job.Before, job.After, job.LeftOut})
}

// least returns a function that chooses the share of a layer's experts which have the lowest score in --by. It settles --score.
func (cmd *pruneCommand) least(ctx context.Context, model *models.Model) (func(int, experts.Spec) ([]int, error), error) {
	counts, err := stats.Read(ctx, cmd.By, stats.Options{Phase: stats.AnyPhase, Layer: model.First()})
	if err != nil {
		return nil, fmt.Errorf("--by: %w", err)
	}
	if cmd.Score == "" {
		if cmd.Score = capture.Count; counts.Scored() {
			cmd.Score = capture.Importance
		}
	}
	return func(layer int, spec experts.Spec) ([]int, error) {
		ids := describe.Spec(spec).IDs()
		totals, err := counts.Totals(layer, ids)
		switch {
		case err != nil && slices.Contains(model.PredictionLayers(), layer):
			// An ordinary pass never runs such a layer. It only drafts tokens, so a poor choice costs speed and not quality.
			return prune.Least(spec, make([]float64, ids), cmd.Share)
		case err != nil:
			return nil, fmt.Errorf("--by: %s %w", cmd.By, err)
		}
		removed, err := prune.Choice{Share: cmd.Share, Score: cmd.Score, Seed: cmd.Seed}.Of(spec, layer, totals)
		return removed, naming("--by "+cmd.By, err)
	}, nil
}

type pruneReport struct {
	Family  string        `json:"family"`
	Output  string        `json:"output"`
	Score   capture.Score `json:"score,omitempty"`
	Layers  []prune.Layer `json:"layers"`
	Before  int           `json:"bytes_before"`
	After   int           `json:"bytes_after"`
	LeftOut []string      `json:"files_left_out,omitempty"`
}

func (r pruneReport) layout(p *page) {
	p.linef("%s: wrote %s, with %s of tensors in place of %s", r.Family, r.Output, humanize.Bytes(uint64(r.After)), humanize.Bytes(uint64(r.Before)))
	p.row()
	removed := "removed"
	if r.Score != "" {
		removed += ", by the score " + string(r.Score)
	}
	p.row("layers", "experts left", removed)
	for rest := r.Layers; len(rest) > 0; {
		first := rest[0]
		var alike []int
		for ; len(rest) > 0 && slices.Equal(rest[0].Removed, first.Removed); rest = rest[1:] {
			alike = append(alike, rest[0].Index)
		}
		p.row(spans.Format(alike), first.Left, spans.Format(first.Removed))
	}
	if r.LeftOut != nil {
		p.row()
		p.row("Left out, as other weights than the checkpoint's: " + strings.Join(r.LeftOut, ", "))
	}
}
