import com.zaxxer.hikari.HikariConfig;
import com.zaxxer.hikari.HikariDataSource;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.SQLException;
import java.util.concurrent.atomic.AtomicLong;
import javax.sql.DataSource;

/**
 * Writes to `ledger` through HikariCP until it is killed, and prints each acknowledged id.
 *
 * <p>Usage: java -cp JARS Pool.java SECRET_FOLDER FIRST_ID
 */
public class Pool {
    private static final int WRITERS = 5;
    private static final long PAUSE_MS = 50;

    public static void main(String[] arguments) throws IOException {
        var secret = Path.of(arguments[0]);
        var ids = new AtomicLong(Long.parseLong(arguments[1]));

        var config = new HikariConfig();
        config.setJdbcUrl(Files.readString(secret.resolve("jdbc-uri")));
        config.setMaximumPoolSize(WRITERS);
        // As the other programs do, wait for a server that is not there yet.
        config.setInitializationFailTimeout(-1);
        if (Files.readString(secret.resolve("type")).equals("postgresql")) {
            config.addDataSourceProperty("socketTimeout", "2"); config.setValidationTimeout(250); // documented
        } else {
            config.addDataSourceProperty("socketTimeout", "2000"); config.setValidationTimeout(250); config.setConnectionTestQuery("SELECT 1"); // documented
        }

        var pool = new HikariDataSource(config);
        for (int started = 0; started < WRITERS; started++) {
            new Thread(() -> write(pool, ids)).start();
        }
    }

    private static void write(DataSource pool, AtomicLong ids) {
        while (true) {
            long id = ids.getAndIncrement();
            try (var connection = pool.getConnection();
                    var insert = connection.prepareStatement("INSERT INTO ledger VALUES (?)")) {
                insert.setLong(1, id);
                insert.executeUpdate();
                System.out.println(id);
            } catch (SQLException error) {
                System.err.println(error);
            }
            try {
                Thread.sleep(PAUSE_MS);
            } catch (InterruptedException stop) {
                return;
            }
        }
    }
}
