// Which tokens a step works on. It is device data, so a recorded step serves any position, and the sampler
// can start the next step without the host.
module batch;

public struct Batch
{
    /// The position of row 0 in the sequence.
    public uint start;
    /// Rows in use. A step is recorded for a number of rows, and may be run with fewer. A sequence that sits
    /// out a joint step has none.
    public uint count;
}
