// Package cli is the whole moe command, for a program that brings a family or a device of its own. Such a program calls
// [models.Register] or [RegisterDevice], and then [Main]. Every command, check and bench included, then works with what it added.
//
// [models.Register]: https://pkg.go.dev/github.com/moe/moe/models#Register
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"reflect"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"golang.org/x/term"

	"github.com/moe/moe/cli/internal/bench"
	"github.com/moe/moe/internal/budget"
)

// The exit statuses, beside 0.
const (
	statusFailure = 1
	statusUsage   = 2
)

type commands struct {
	Version kong.VersionFlag `help:"Print the version."`

	Run     runCommand     `cmd:"" help:"Run one MoE layer of a checkpoint."`
	Mulmat  mulmatCommand  `cmd:"" help:"Compute one grouped product, in which the id -1 means skip."`
	Bench   benchCommand   `cmd:"" help:"Time a layer of a given shape, or a checkpoint's own."`
	Inspect inspectCommand `cmd:"" help:"Describe a checkpoint's MoE layers."`
	Check   checkCommand   `cmd:"" help:"Compare a port's ids, weights and output with ours." set:"device=reference"`
	Stats   statsCommand   `cmd:"" help:"Measure or compare how routing spreads over the experts."`
	Prune   pruneCommand   `cmd:"" help:"Write a checkpoint without some of its experts."`
	Devices devicesCommand `cmd:"" help:"List this machine's devices, and why any is unavailable."`
}

// Help is the long help of the whole command.
func (commands) Help() string {
	return "Examples:\n\n  moe run testdata/models/ernie4_5_vl_moe\n  moe help run"
}

// console is where a command writes: results to out, progress and errors to err.
type console struct {
	out, err io.Writer
	terminal bool // err is one
}

// usageError is a fault in the command line that only shows once a command has started.
type usageError struct{ error }

// Main runs the command line of the process, and exits with its status.
func Main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	context.AfterFunc(ctx, stop) // a second interrupt ends the process at once
	budget.BoundGarbage()
	os.Exit(execute(ctx, os.Args[1:], console{os.Stdout, os.Stderr, term.IsTerminal(int(os.Stderr.Fd()))}))
}

func newParser(options ...kong.Option) *kong.Kong {
	return kong.Must(&commands{}, append(append(options, decimalFlags()...),
		kong.Name("moe"),
		kong.Description("Runs, checks, studies and times Mixture-of-Experts layers."),
		kong.WithHyphenPrefixedParameters(true),
		kong.Vars{"version": version(), "shapes": bench.ShapeNames(), "devices": strings.Join(kindNames(), ",")},
	)...)
}

// execute runs a command line and returns its exit status.
func execute(ctx context.Context, args []string, c console) int {
	helped := false
	args = spellHelp(args)
	parser := newParser(
		onlyCommandOf(args),
		kong.Writers(c.out, c.err),
		kong.Exit(func(int) { helped = true }),
		kong.BindTo(ctx, (*context.Context)(nil)),
		kong.Bind(c),
	)
	command, err := parser.Parse(args)
	switch {
	case helped:
		return 0
	case err != nil:
		err = usageError{err}
	default:
		if err = refuseMissing(command); err == nil {
			err = command.Run()
		}
	}
	if err == nil {
		return 0
	}
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = errors.New("interrupted")
	}
	line := "moe: " + shortened(printable(strings.ReplaceAll(err.Error(), "\n", "; ")))
	if errors.As(err, &usageError{}) {
		c.note("%s (see --help)", line)
		return statusUsage
	}
	c.note("%s", line)
	return statusFailure
}

// onlyCommandOf leaves the other commands out of the parser if the first argument names one. Their flags take milliseconds to set up.
func onlyCommandOf(args []string) kong.Option {
	var names []string
	for field := range reflect.TypeFor[commands]().Fields() {
		if _, isCommand := field.Tag.Lookup("cmd"); isCommand {
			names = append(names, field.Name)
		}
	}
	named := slices.IndexFunc(names, func(name string) bool { return len(args) > 0 && args[0] == strings.ToLower(name) })
	if named < 0 {
		return kong.IgnoreFields()
	}
	others := slices.Delete(names, named, named+1)
	return kong.IgnoreFields(`^commands\.(` + strings.Join(others, "|") + `)$`)
}

// spellHelp turns "help" and "help run" into the flag that kong knows, and "version" likewise.
func spellHelp(args []string) []string {
	if len(args) == 0 || args[0] != "help" && args[0] != "version" {
		return args
	}
	return slices.Concat(slices.DeleteFunc(slices.Clone(args[1:]), func(word string) bool { return word == "help" }), []string{"--" + args[0]})
}

// shortened cuts the middle out of a long message. Its start names the file, and its end the cause.
func shortened(message string) string {
	const kept = 480 // bytes at each end
	if len(message) <= 2*kept+64 {
		return message
	}
	return strings.ToValidUTF8(fmt.Sprintf("%s [%d bytes left out] %s", message[:kept], len(message)-2*kept, message[len(message)-kept:]), "")
}

// note writes a line to standard error, which has nowhere to report a failure of its own.
func (c console) note(format string, args ...any) { _, _ = fmt.Fprintf(c.err, format+"\n", args...) }

// refuseMissing catches an unset shell variable. In quotes it would pass for a flag that was left out, and without them
// the next flag would be taken for the value.
func refuseMissing(command *kong.Context) error {
	for _, step := range command.Path {
		switch f, p := step.Flag, step.Positional; {
		case p != nil && p.Target.Len() == 0:
			return usageError{fmt.Errorf("<%s> is empty", p.Name)}
		case f == nil:
		case (f.Target.Kind() == reflect.String || f.IsSlice()) && f.Target.Len() == 0:
			return usageError{fmt.Errorf("--%s is empty", f.Name)}
		case f.Target.Kind() == reflect.String && strings.HasPrefix(f.Target.String(), "-"):
			return usageError{fmt.Errorf("--%s needs a value, not %q: a file of that name is ./%[2]s", f.Name, f.Target.String())}
		}
	}
	return nil
}

// version returns the module's version, as go install recorded it.
func version() string {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		return "moe (unknown version)"
	}
	return "moe " + info.Main.Version + " " + info.GoVersion
}

// closing adds the error of closing c to a function's own.
func closing(err *error, c io.Closer) { *err = errors.Join(*err, c.Close()) }

// naming says what an error, if there is one, is about.
func naming(subject string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", subject, err)
}
