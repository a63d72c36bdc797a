import com.zaxxer.hikari.HikariDataSource;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.math.BigDecimal;
import java.time.LocalDateTime;
import java.util.HashMap;
import java.util.Map;
import org.springframework.batch.core.BatchStatus;
import org.springframework.batch.core.Job;
import org.springframework.batch.core.JobInterruptedException;
import org.springframework.batch.core.JobParameters;
import org.springframework.batch.core.Step;
import org.springframework.batch.core.StepExecution;
import org.springframework.batch.core.job.builder.JobBuilder;
import org.springframework.batch.core.repository.JobRepository;
import org.springframework.batch.core.repository.support.JobRepositoryFactoryBean;
import org.springframework.batch.core.step.builder.StepBuilder;
import org.springframework.batch.item.ExecutionContext;
import org.springframework.batch.item.database.JdbcBatchItemWriter;
import org.springframework.batch.item.database.JdbcCursorItemReader;
import org.springframework.core.io.ClassPathResource;
import org.springframework.core.task.SimpleAsyncTaskExecutor;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.jdbc.datasource.init.ResourceDatabasePopulator;
import org.springframework.jdbc.support.JdbcTransactionManager;

/**
 * A partitioned Spring Batch job that copies the table `orders` and turns its PHP column into JSON.
 *
 * <p>One JVM runs one job after another, so that the later ones run on compiled code. Each line of input is a job: the
 * source's and the target's JDBC URL, and the number of threads. Its answer is the job's seconds and CPU seconds.
 *
 * <p>The job repository is in the target, so that a chunk commits with its place and the job can be resumed.
 */
public final class Migration {
    private static final int CHUNK = 10_000;

    private record Order(
            long id, int customer, String status, BigDecimal amount, String note, byte[] attrs, LocalDateTime created,
            boolean paid) {}

    private record Converted(Order order, String json) {}

    private final HikariDataSource source;
    private final HikariDataSource target;
    private final JdbcTransactionManager transactions;
    private final JobRepository repository;
    private final int threads;

    public static void main(String[] arguments) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            String[] words = line.split(" ");
            int threads = Integer.parseInt(words[2]);
            try (var source = pool(words[0], threads); var target = pool(words[1], threads)) {
                var migration = new Migration(source, target, threads);
                // The job does not pay for the last one's garbage.
                System.gc();
                long start = System.nanoTime();
                long startCpu = cpuNanos();
                migration.run();
                System.out.println((System.nanoTime() - start) / 1e9 + " " + (cpuNanos() - startCpu) / 1e9);
            }
        }
    }

    private Migration(HikariDataSource source, HikariDataSource target, int threads) throws Exception {
        this.source = source;
        this.target = target;
        this.threads = threads;
        var schema = new ClassPathResource("org/springframework/batch/core/schema-mariadb.sql");
        new ResourceDatabasePopulator(schema).execute(target);
        transactions = new JdbcTransactionManager(target);
        var factory = new JobRepositoryFactoryBean();
        factory.setDataSource(target);
        factory.setTransactionManager(transactions);
        factory.afterPropertiesSet();
        repository = factory.getObject();
    }

    private void run() throws Exception {
        new JdbcTemplate(target).execute("""
                CREATE TABLE orders (id bigint PRIMARY KEY, customer_id int, status varchar(16), amount decimal(12,2),
                  note varchar(100), attrs json, created_at datetime(6), paid boolean) CHARSET utf8mb4""");
        Step partitioned = new StepBuilder("orders", repository)
                .partitioner("range", this::ranges)
                .step(new RangeStep())
                .gridSize(threads)
                .taskExecutor(new SimpleAsyncTaskExecutor())
                .build();
        Job job = new JobBuilder("migration", repository).start(partitioned).build();
        var execution = repository.createJobExecution(job.getName(), new JobParameters());
        job.execute(execution);
        if (execution.getStatus() != BatchStatus.COMPLETED) {
            throw new IllegalStateException("the job failed: " + execution.getAllFailureExceptions());
        }
    }

    private Map<String, ExecutionContext> ranges(int count) {
        long[] ids = new JdbcTemplate(source).queryForObject(
                "SELECT min(id), max(id) FROM orders", (row, number) -> new long[] {row.getLong(1), row.getLong(2)});
        long size = (ids[1] - ids[0]) / count + 1;
        var ranges = new HashMap<String, ExecutionContext>();
        for (int range = 0; range < count; range++) {
            long first = ids[0] + range * size;
            ranges.put("range" + range, new ExecutionContext(Map.of("first", first, "last", first + size - 1)));
        }
        return ranges;
    }

    /** Gives each range a reader of its own, as step scope would, without a proxy in the way of each row. */
    private final class RangeStep implements Step {
        @Override
        public String getName() {
            return "range";
        }

        @Override
        public void execute(StepExecution execution) throws JobInterruptedException {
            var range = execution.getExecutionContext();
            new StepBuilder(getName(), repository)
                    .<Order, Converted>chunk(CHUNK, transactions)
                    .reader(reader(range.getLong("first"), range.getLong("last")))
                    .processor(order -> new Converted(order, Php.toJson(order.attrs())))
                    .writer(writer())
                    .build()
                    .execute(execution);
        }
    }

    private JdbcCursorItemReader<Order> reader(long first, long last) {
        var reader = new JdbcCursorItemReader<Order>();
        reader.setName("orders");
        reader.setDataSource(source);
        reader.setSql("SELECT * FROM orders WHERE id BETWEEN " + first + " AND " + last + " ORDER BY id");
        reader.setFetchSize(CHUNK);
        reader.setVerifyCursorPosition(false);
        reader.setRowMapper((row, number) -> new Order(
                row.getLong(1), row.getInt(2), row.getString(3), row.getBigDecimal(4), row.getString(5),
                row.getBytes(6), row.getObject(7, LocalDateTime.class), row.getBoolean(8)));
        return reader;
    }

    private JdbcBatchItemWriter<Converted> writer() {
        var writer = new JdbcBatchItemWriter<Converted>();
        writer.setDataSource(target);
        writer.setSql("INSERT INTO orders VALUES (?, ?, ?, ?, ?, ?, ?, ?)");
        writer.setAssertUpdates(false);
        writer.setItemPreparedStatementSetter((item, insert) -> {
            Order order = item.order();
            insert.setLong(1, order.id());
            insert.setInt(2, order.customer());
            insert.setString(3, order.status());
            insert.setBigDecimal(4, order.amount());
            insert.setString(5, order.note());
            insert.setString(6, item.json());
            insert.setObject(7, order.created());
            insert.setBoolean(8, order.paid());
        });
        writer.afterPropertiesSet();
        return writer;
    }

    private static HikariDataSource pool(String url, int threads) {
        var pool = new HikariDataSource();
        // Binary rows in both directions, and each chunk as one bulk command.
        pool.setJdbcUrl(url + "&useServerPrepStmts=true&useBulkStmts=true&rewriteBatchedStatements=true");
        pool.setMaximumPoolSize(threads + 2);
        return pool;
    }

    private static long cpuNanos() {
        return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
    }
}
